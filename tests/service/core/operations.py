"""The core's operations, as a transport calls them."""

from sparse8_service.core.inference.runner import Question
from tests.service.calls import file_of


def upload(service, name, state):
    return upload_file(service, name, file_of(state))


def upload_file(service, name, data):
    async def receive(claim):
        claim.take(len(data))
        return data

    return service.upload(name, "safetensors", None, receive)


async def infer(service, inputs, parameters, growth=1):
    context = service.begin()
    with context.claim:
        resident = await service.model_to_call("m", None, context)
        return await service.infer(resident, Question(inputs, parameters, growth=growth), context)
