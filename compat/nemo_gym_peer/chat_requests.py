"""What Gym's `vllm_model` would send for each request in the first file, written to the second."""

import json
import sys
from pathlib import Path
from unittest.mock import MagicMock

from nemo_gym.openai_utils import NeMoGymResponseCreateParamsNonStreaming as Request
from nemo_gym.server_utils import ServerClient
from responses_api_models.vllm_model.app import VLLMModel, VLLMModelConfig

config = VLLMModelConfig(
    **{"host": "127.0.0.1", "port": 0, "entrypoint": "", "name": "", "model": "m"},
    **{"base_url": "http://127.0.0.1:0/v1", "api_key": "none"},
    return_token_id_information=False,
    uses_reasoning_parser=True,
)
model = VLLMModel(config=config, server_client=MagicMock(spec=ServerClient, global_config_dict={}))


def sent(request):
    try:
        chat = model._converter.responses_to_chat_completion_create_params(Request(**request))
        body = chat.model_dump(exclude_unset=True)
        return model._preprocess_chat_completion_create_params(MagicMock(), body)
    except (ValueError, NotImplementedError) as error:
        return {"error": str(error)}


requests = json.loads(Path(sys.argv[1]).read_text())
Path(sys.argv[2]).write_text(json.dumps(list(map(sent, requests))))
