import anyio
import pytest


@pytest.fixture(params=["asyncio", "trio"])
def run(request):
    async def in_tasks(scenario):
        async with anyio.create_task_group() as tasks:
            await scenario(tasks)
            tasks.cancel_scope.cancel()

    return lambda scenario: anyio.run(in_tasks, scenario, backend=request.param)
