"""A multi-tenant API: plans, a lock-out on failed logins, a cap for each tenant and a daily quota.

uvicorn examples.saas_api.app:app --workers 2
curl -i localhost:8000/search -H "Authorization: Bearer free-token"
guardrail limit show api tenant-1
"""

import asyncio
from dataclasses import dataclass
from secrets import compare_digest
from typing import Annotated

from fastapi import Body, Depends, FastAPI, HTTPException
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from guardrail import Cap, Guard, Guardrail, RateLimit


@dataclass(frozen=True)
class Tenant:
    id: str
    plan: str


# These stand in for a database.
TENANTS = {
    "free-token": Tenant("tenant-1", "free"),
    "paid-token": Tenant("tenant-2", "paid"),
    "staff-token": Tenant("tenant-3", "staff"),
}
ACCOUNTS = {"demo": ("demo-password", "free-token")}

guard = Guard(
    name="saas",
    limits={
        "api": RateLimit(plans={"free": "10/minute", "paid": "600/minute", "staff": "unlimited"}),
        "rows": RateLimit("1000/day", window="calendar"),
        "logins": RateLimit("5/15 minutes", count_statuses=[401]),
        "exports": Cap(2),
    },
)
api, rows, logins, exports = map(guard.limit, ("api", "rows", "logins", "exports"))

app = FastAPI()
app.add_middleware(Guardrail, guard=guard)


async def current_tenant(
    bearer: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())],
) -> Tenant:
    if (tenant := TENANTS.get(bearer.credentials)) is None:
        raise HTTPException(401)
    await api.aspend(tenant.id, plan=tenant.plan)
    return tenant


CurrentTenant = Annotated[Tenant, Depends(current_tenant)]


@app.post("/login")
async def log_in(name: Annotated[str, Body()], password: Annotated[str, Body()]) -> dict[str, str]:
    await logins.aspend(name)  # by account, so that more addresses get an attacker no more tries
    expected, token = ACCOUNTS.get(name, ("", ""))
    if not (token and compare_digest(password.encode(), expected.encode())):
        raise HTTPException(401)
    return {"token": token}


@app.get("/search")
async def search(tenant: CurrentTenant) -> dict[str, list[str]]:
    return {"results": []}


@app.post("/exports")
async def export(tenant: CurrentTenant) -> dict[str, int | None]:
    await rows.aspend(tenant.id)
    async with exports.hold(tenant.id):
        await asyncio.sleep(0.5)
        exported = 400  # known only now
    await rows.acharge(tenant.id, exported - 1)
    return {"exported": exported, "rows_left_today": (await rows.ausage(tenant.id)).remaining}
