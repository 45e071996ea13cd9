#!/bin/sh
# Sweeps the weights of ReLU stability and L1 over two seeds, and ends with sweep/report/groups.tex and groups.pdf.
set -e

for stability in 2e-4 2e-3; do
    for l1 in 1e-5 1e-4; do
        for seed in 0 1; do
            certlight fit --trainer.default_root_dir sweep --trainer.max_epochs 4 --seed_everything $seed \
                --model.regularizers.ReluStability.weight $stability --model.regularizers.L1.weight $l1
        done
    done
done
certlight certify sweep/default/*/checkpoints/last.ckpt --method exact --samples 200 --timeout 1 --out sweep/results
certlight report sweep/results --out sweep/report
