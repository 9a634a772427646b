"""vLLM, SGLang and llama.cpp as samplers: token ids in, token ids and logprobs out.

Start with `model`. To add a kind of server, see `apis`. Nothing here needs torch.
"""
