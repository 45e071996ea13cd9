import json
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import certlight
from certlight.certify.identity import fingerprint

SIGMA = 0.25
UNET = {"sample_size": 2, "block_out_channels": [4], "norm_num_groups": 2, "layers_per_block": 1}
UNET |= {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["UpBlock2D"], "attention_head_dim": 4}


def save(folder, *, seed=0, constant=None, **schedule):
    """A tiny diffusion model. With `constant`, that is all that its network gives."""
    diffusers = pytest.importorskip("diffusers")
    torch.manual_seed(seed)
    unet = diffusers.UNet2DModel(**UNET).eval().requires_grad_(False)
    if constant is not None:
        unet.conv_out.weight.zero_()
        unet.conv_out.bias.fill_(constant)
    scheduler = diffusers.DDPMScheduler(**schedule)
    unet.save_pretrained(Path(folder, "unet"))
    scheduler.save_pretrained(Path(folder, "scheduler"))
    return unet, scheduler


def brightness():
    """Class 1 where the mean of the inputs is above 0."""
    layer = nn.Linear(12, 2, bias=False).requires_grad_(False)
    layer.weight.copy_(torch.tensor([[0.0], [1.0]]))
    return nn.Sequential(nn.Flatten(), layer)


@pytest.mark.parametrize("kind", ["epsilon", "v_prediction", "sample"])
def test_it_takes_the_step_that_diffusers_takes(tmp_path, kind):
    unet, scheduler = save(tmp_path, prediction_type=kind)
    x = torch.rand(5, 3, 2, 2) + SIGMA * torch.randn(5, 3, 2, 2)
    t = 145  # the first at which the linear schedule has noise of 2σ
    x_t = scheduler.alphas_cumprod[t].sqrt() * (2 * x - 1)
    clean = (scheduler.step(unet(x_t, t).sample, t, x_t).pred_original_sample + 1) / 2
    model = certlight.Denoised(nn.Identity(), tmp_path, SIGMA, mean=[0.1, 0.2, 0.3], std=2)
    torch.testing.assert_close(model(x), (clean - torch.tensor([0.1, 0.2, 0.3]).view(3, 1, 1)) / 2)


def test_the_classifier_gets_the_denoised_image_and_then_its_normalisation(tmp_path):
    save(tmp_path, constant=0.5, prediction_type="sample")  # every pixel becomes 0.75
    x = torch.zeros(1, 3, 2, 2)
    for mean, expected in ((0.7, 1), (0.8, 0)):
        (by_option,) = certlight.Smoothing(SIGMA, n0=4, n=50, denoiser=str(tmp_path), mean=mean)(brightness(), x)
        (by_class,) = certlight.Smoothing(SIGMA, n0=4, n=50)(
            certlight.Denoised(brightness(), tmp_path, SIGMA, mean=mean), x
        )
        assert by_option.prediction == by_class.prediction == expected
        assert by_option.votes == by_class.votes == [50, 0, 50]


def test_settings_that_do_not_suit_the_denoiser_are_named(tmp_path):
    save(tmp_path)
    model = certlight.Denoised(brightness(), tmp_path, SIGMA)
    x = torch.rand(1, 3, 2, 2)
    with pytest.raises(certlight.InputError, match="give mean and std to it"):
        certlight.Smoothing(SIGMA, mean=0.5)(model, x)
    with pytest.raises(certlight.InputError, match=r"takes images of shape \(3, 2, 2\)"):
        certlight.Smoothing(SIGMA, denoiser=str(tmp_path))(brightness(), x.view(1, 1, 3, 4))
    with pytest.raises(certlight.InputError, match="as much noise"):
        certlight.Denoised(brightness(), tmp_path, 1000)
    with pytest.warns(match="set for σ = 0.25, not 0.5") as warned:
        certlight.Smoothing(0.5, n0=4, n=20)(model, x)
    assert len(warned) == 1  # so its rows were proved independent
    (tmp_path / "scheduler/scheduler_config.json").write_text("{}")
    with pytest.raises(certlight.InputError, match="schedule of betas"):
        certlight.Denoised(brightness(), tmp_path, SIGMA)


def test_a_run_is_held_to_the_denoiser_that_it_tracked(cli, linear):
    save("ddpm")
    tracked = {"sigma": SIGMA, "denoiser": "ddpm", "samples": 1, "n": 60, "n0": 2, "predict_n": 20}
    config = {"model": {"network": "certlight.MLP"}, "data": {"source": str(linear.data)}}
    callbacks = [{"class_path": "certlight.SmoothingCertification", "init_args": tracked}]
    Path("tiny.yaml").write_text(json.dumps(config | {"trainer": {"max_epochs": 1, "callbacks": callbacks}}))
    cli("fit", "--config", "tiny.yaml")
    save("ddpm", seed=1)
    certify = ["certify", "runs/tiny/version_0/checkpoints/last.ckpt", "--samples", 1]
    assert "not the one" in cli(*certify, status=2).err
    assert "denoiser" not in cli(*certify, "--denoiser", "none", "--out", "plain").out


def test_a_denoised_model_from_python_has_a_hash(tmp_path):
    save(tmp_path)
    hashes = {fingerprint(certlight.Denoised(brightness(), tmp_path, sigma)) for sigma in (0.25, 0.25, 0.5)}
    assert len(hashes) == 2


def test_a_folder_names_its_denoiser_and_is_held_to_it(cli, linear):
    save("ddpm", constant=-0.9, prediction_type="sample")
    command = [*linear.command, "--sigma", SIGMA, "--n0", 4, "--n", 30, "--indices", "0:3", "--denoiser", "ddpm"]
    command += ["--proofs", "--out", "out", "--independent_rows", "true"]
    assert f"throughthedenoiser{Path('ddpm').resolve()}" in "".join(cli(*command).out.split())
    rows = [json.loads(line) for line in Path("out/smoothing.jsonl").read_text().splitlines()]
    assert [row["prediction"] for row in rows] == 3 * [int(0.05 * linear.w.sum() + linear.b < 0)]
    cli("check", "out", "--redraw", "--workers", 1)

    save("ddpm", constant=0.9, prediction_type="sample")
    assert "denoiser" in cli(*command, status=2).err
    assert "not the one" in cli("check", "out", "--redraw", "--workers", 1, status=2).err
    shutil.rmtree("ddpm")
    assert "not on this machine" in cli("check", "out", "--redraw", "--workers", 1, status=2).err
