from starlette.applications import Starlette

from guardrail import Guardrail

app = Starlette()
app.add_middleware(Guardrail, max_concurency=10)
