"""One supervised pass, timed beside TRL's SFTTrainer: `python -m bench.sft`."""
