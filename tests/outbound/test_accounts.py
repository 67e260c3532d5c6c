"""Which calls a provider's Retry-After concerns."""

import pytest

from guardrail._shared.status import Holdoff, hold_off, holdoff_name
from guardrail._shared.store import Store
from guardrail.outbound._account import account_of


def account(place, value):
    name, _, text = place.format(value).partition(": ")
    return account_of(f"https://api.example/{'' if text else name}", [(name, text)] if text else [])


@pytest.mark.parametrize(
    "place",
    [
        "Authorization: Bearer {}",
        "Authorization: AWS4-HMAC-SHA256 Credential={}/s3, Signature=1",
        "X-API-Key: {}",
        "Ocp-Apim-Subscription-Key: {}",
        "X-Shopify-Access-Token: {}",
        "Cookie: theme=dark; sessionid={}",
        "?key={}",
        "?q=1&access_token={}",
    ],
)
def test_another_credential_is_another_account(place):
    assert account(place, "ann") == account(place, "ann") != account(place, "bob")


@pytest.mark.parametrize(
    "place",
    [
        "Authorization: AWS4-HMAC-SHA256 Credential=ann/s3, Signature={}",
        'Authorization: OAuth oauth_token="ann", oauth_nonce="{}"',
        "Idempotency-Key: {}",
        "X-CSRF-Token: {}",
        "traceparent: {}",
        "Cookie: tracker={}",
        "?pageToken={}",
        "items/{}",
    ],
)
def test_what_differs_from_call_to_call_is_not(place):
    assert account(place, "1") == account(place, "2")


def test_any_number_of_accounts_share_one_record_which_keeps_the_longest_waits():
    store = Store()
    for number in range(1, 601):
        hold_off(store, holdoff_name("dependency:api", number), until=number)
    [(_, record)] = store.records(Holdoff)
    assert [record.end_for(each) for each in (1, 300, 600, 601)] == [0, 300, 600, 0]


def test_an_older_servers_holdoff_is_for_all_accounts():
    hold_off(store := Store(), "dependency:api", until=5)
    assert store.record(Holdoff, "dependency:api").end_for(7) == 5
