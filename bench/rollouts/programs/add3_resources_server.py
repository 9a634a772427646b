"""add3 for NeMo Gym, as a resources server."""

from add3 import add, grade
from fastapi import FastAPI
from nemo_gym.base_resources_server import (
    BaseResourcesServerConfig,
    BaseVerifyRequest,
    BaseVerifyResponse,
    SimpleResourcesServer,
)
from pydantic import BaseModel


class Terms(BaseModel):
    a: int
    b: int


class Attempt(BaseVerifyRequest):
    answer: str


class Add3Server(SimpleResourcesServer):
    ray_enabled = False
    config: BaseResourcesServerConfig

    def setup_webserver(self) -> FastAPI:
        app = super().setup_webserver()
        app.post("/add")(self.add)
        return app

    async def add(self, body: Terms) -> int:
        return add(body.a, body.b)

    async def verify(self, body: Attempt) -> BaseVerifyResponse:
        reward = grade(body.response.output_text, body.answer)
        return BaseVerifyResponse(**body.model_dump(), reward=reward)


if __name__ == "__main__":
    Add3Server.run_webserver()
