"""Chat models, token-level samplers, chat rendering and the token tree."""
