"""The shares of a whole domain on which a property is proved, refuted and open."""
