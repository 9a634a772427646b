"""Inference servers as samplers: token ids in, token ids and logprobs out. Nothing needs torch."""
