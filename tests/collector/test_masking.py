"""Which texts are secrets. Keys are put together here, so that no scanner takes this file for a leak."""

import base64
import json
import random
import re
import uuid
from string import ascii_letters, digits, hexdigits

import pytest
from hypothesis import given
from hypothesis import strategies as st

from loopwatch_collector.redaction.masker import PIECE_LENGTH, Masker, Redaction

chance = random.Random(21)


def drawn(length, characters=ascii_letters + digits):
    return "".join(chance.choices(characters, k=length))


def jwt():
    parts = [b'{"alg":"HS256"}', b'{"sub":"ana"}', chance.randbytes(32)]
    return ".".join(base64.urlsafe_b64encode(part).decode().rstrip("=") for part in parts)


def masker(fields=(), patterns=(), token="t0ken"):
    return Masker(Redaction(tuple(fields), tuple(map(re.compile, patterns))), token)


LINES = [drawn(64) for _ in range(3)]
PREFIXES = ["sk-", "sk-proj-", "sk-ant-api03-", "sk_live_", "ghp_", "github_pat_", "glpat-", "xoxb-17-", "hf_", "AIza"]
# Each is a text with a place for the secret, and the secret.
SECRETS = [
    *(("use {} for this", prefix + drawn(40)) for prefix in PREFIXES),
    ("{}", "AKIA" + drawn(16).upper()),
    ("SG.{}", f"{drawn(22)}.{drawn(43)}"),
    ("the key:\n{}\n", "sk-" + drawn(48)),
    ("密钥是{}。", "sk-" + drawn(48)),
    ("/login?next=%2F&t%3D{}", "ghp_" + drawn(36)),
    ("session {} expired", jwt()),
    ("Authorization: {}", f"Bearer {drawn(32)}"),
    ("sent Bearer {} to it", drawn(32)),
    ("curl -H 'authorization: bearer {}' example.com", drawn(12, digits)),
    ("Authorization: {}\r\n", "Basic YW5hOmh1bnRlcjI="),
    ("Cookie: {}\r\n", f"theme=dark; sid={drawn(32)}"),
    ("https://hooks.slack.com/services/T01/B02/{}", drawn(24)),
    ("-----BEGIN RSA PRIVATE KEY-----\n{}\n-----END RSA PRIVATE KEY-----", "\n".join(LINES)),
    ("-----BEGIN OPENSSH PRIVATE KEY-----\n{}", "\n".join(LINES)),
    ("could not reach postgres://app:{}@db:5432/shop", "p@ss:word"),
    ("redis://:{}@cache", "hunter"),
    ("curl -s -u ana:{} example.com", "hunter"),
    ('{{"user": "ana", "password": "{}"}}', "correct horse"),
    ('{{"password":"{}"}}', 'a\\"b\\\\'),
    ('{{"newPassword": "{}"}}', "pässwörd"),
    ('{{"cvv": {}, "amount": 5}}', "737"),
    ('{{"client_secret": "{}"}}', "abc"),
    ('{{"X-Api-Key": "{}"}}', "abcdef"),
    ('{{"token": "{}"}}', drawn(12) + "0" + drawn(12)),
    ("{{'user': 'ana', 'password': '{}'}}", "hunter"),
    ("login(user='ana', password='{}')", "hunter"),
    ('PASSWORD = "{}"', "hunter"),
    ("export DB_PASSWORD={}\n", "change_me"),
    ("AWS_SECRET_ACCESS_KEY={}", "wJal/" + drawn(35)),
    ("db:\n  password: {}\n  port: 5432", "changeme"),
    ("GET /login?user=ana&password={}&next=home", "changeme"),
    ("Server=db;Password={};Database=shop", "Ch4nge!"),
    ("user=ana password={} host=db", "supersecret"),
    ("mysql --password={} shop", "changeme"),
    ("<password>{}</password>", "correct horse"),
    ("my password is {}, thanks", "hunter22"),
    ("**Password:** {}\n", "hunter22"),
    ("- **API key**: `{}`", drawn(32)),
    ("`client_secret`: {}", drawn(32)),
    ("Use the API key {} for the CRM.", drawn(32, hexdigits)),
    ("os.environ['API_KEY'] = '{}'", "hunter"),
    ('{{"password_confirmation": "{}"}}', "hunter"),
    ("user=ana&password2={}&next=home", "hunter"),
    ('{{"env": [{{"name": "DB_PASSWORD", "value": "{}"}}]}}', "hunter"),
    ("[{{'Key': 'X-Api-Key', 'Value': '{}'}}]", "hunter"),
    ("- name: API_TOKEN\n  value: {}\n", drawn(32, hexdigits)),
    ("[(b'host', b'shop'), (b'authorization', b'{}')]", f"Token {drawn(40, hexdigits)}"),
    ('request.add_header("x-api-key", "{}")', drawn(32, hexdigits)),
    ("requests.get(url, auth=('ana', '{}'))", "hunter"),
    ("mysql -u root -p{} shop", "hunter"),
    ("AZURE_OPENAI_KEY={}\n", drawn(32, hexdigits)),
    ("environ({{'MAILGUN_KEY': '{}'}})", f"key-{drawn(32, hexdigits)}"),
    ("https://maps.example.com/?key={}&q=1", drawn(32, hexdigits)),
    ("https://files.example.com/a.pdf?X-Amz-Signature={}", drawn(64, hexdigits)),
    ("https://files.example.com/a.pdf?sv=1&sig={}&sp=r", f"{drawn(40, hexdigits)}%3D"),
    ("/login?next=%2F%3Faccess_token%3D{}%26a", drawn(32)),
    ("card {} declined", "4111111111111111"),
    ("Card: {}, 12/29", "5500 0055 5555 5559"),
    ("paid with\n{}.", "4242-4242-4242-4242"),
    ("order 4711 {} 1229", "4242 4242 4242 4242"),
    ("Ana,{},12/29", "3782 822463 10005"),
    ('{{"card": {}, "amount": 5}}', "4242424242424242"),
    ('{{"cards": [17, {}]}}', "6011111111111117"),
]
HARMLESS = [
    "def login(user: str, password: str) -> None:",
    "def unzip(path, pwd=None):",
    "password = request.form['password']",
    "self.password = password",
    "connect(user=user, password=password, api_key=settings.API_KEY)",
    "    password: SecretStr\n    api_key: Optional[str] = None",
    "  password: string;\n",
    'api_key = os.environ["API_KEY"]',
    'if password == "": raise',
    'input("Password: ") + "x"',
    'dsn = "password=" + secret + "&x"',
    "postgres://app:${DB_PASSWORD}@db and http://localhost:8080?to=ana@example.com",
    "password: {{ vault_password }}",
    "Invalid password: please try again",
    "Reset your password here. It takes 2 minutes.",
    "PWD=/home/ana",
    "- `password`: the user's password\n- **api_key**: `str`\nPassword: ********",
    'fields = ("password", "password_confirmation"); row["password"] = form["password"]',
    '[{"name": "password", "value": ""}, {"name": "REGION", "value": "eu-west-1"}]',
    "- name: DB_PASSWORD\n  valueFrom:\n    secretKeyRef: shop\n- name: API_KEY\n  value: ${API_KEY}",
    "mysql -u root -P3306 -p shop; mysql -u root | grep -past",
    f"cache_key={drawn(32, hexdigits)} SORT_KEY=created_at_2024_and_then_name GPG_KEY={drawn(40, hexdigits)}",
    "The API key authentication_middleware_v2 reads /objects?key=reports/2024/summary-of-sales",
    "Use Bearer authentication, as in Bearer YOUR_ACCESS_TOKEN_GOES_HERE",
    'if "-----BEGIN PRIVATE KEY-----" in text:',
    "pip install sk-learn-model-selection; class='sk-container-id-1-toggle'",
    "task-0123456789abcdef0123456789abcdef and disk-0123456789abcdef0123",
    '{"prompt": "Enter your password: ", "next": "x"}',
    '{"properties": {"password": {"type": "string"}}, "password": null}',
    '{"token": "the", "input_tokens": 1200, "authorization": "approved", "cookie": "chocolate chip"}',
    f'{{"next_page_token": "{drawn(40)}", "idempotency_key": "{uuid.UUID(int=chance.getrandbits(128))}"}}',
    '{"order_id": 4111111111111111, "userId": "4242424242424242", "score": 0.4111111111111111}',
    "4111111111111112 at 1796126400123456, tweet 4111111111111111000, /orders/4111111111111111",
    "3900 4000 4111 1111 1111 1111 4300",
]


def as_sent(text):
    """Alone, as a tool's result in a prompt, and within a message that is itself held as text."""
    once = json.dumps([{"role": "tool", "content": text}])
    return [text, once, json.dumps({"messages": once}), json.dumps([text], ensure_ascii=False)]


def as_written(sent):
    first, *others = sent
    return [first, json.loads(others[0])[0]["content"], json.loads(json.loads(others[1])["messages"])[0]["content"]]


@pytest.mark.parametrize(("frame", "secret"), SECRETS, ids=[frame for frame, _ in SECRETS])
def test_a_secret_is_masked_and_all_around_it_stays(frame, secret):
    mask, text = masker(), frame.format(secret)
    masked = list(map(mask.text, as_sent(text)))
    before, after = map(re.escape, frame.format("\0").split("\0"))
    for each in as_written(masked):
        assert re.fullmatch(rf'{before}"?\[masked [\w ]+\]"?{after}', each), each
        if frame.startswith('{{"'):
            json.loads(each)
    assert json.loads(masked[-1]) and list(map(masker().text, masked)) == masked


@pytest.mark.parametrize("text", HARMLESS)
def test_code_ids_and_prose_stay(text):
    assert [masker().text(each) for each in as_sent(text)] == as_sent(text)


def test_random_ids_and_encoded_data_stay():
    ids = [str(uuid.UUID(int=chance.getrandbits(128))) for _ in range(2000)]
    ids += [f"call_{drawn(24)}" for _ in range(2000)] + [chance.randbytes(20).hex() for _ in range(2000)]
    ids += [str(chance.randrange(10**17, 10**19)) for _ in range(2000)] + [chance.random() for _ in range(2000)]
    text = json.dumps([ids, base64.b64encode(chance.randbytes(200_000)).decode()])
    assert masker().text(text) is text


def test_a_key_with_each_line_in_quotes_keeps_no_line():
    code = "\n".join(f'"{line}\\n"' for line in ["-----BEGIN PRIVATE KEY-----", *LINES, "-----END PRIVATE KEY-----"])
    assert not any(line in masker().text(code) for line in LINES)


def test_masks_tell_secrets_apart_and_depend_on_the_seal():
    one, other = "card 4111111111111111", "card 4242424242424242"
    assert masker().text(one) == masker().text(one) != masker().text(other)
    assert masker().text(one) != masker(token="other").text(one)


def test_an_attributes_own_key_counts_and_ids_stay_unless_they_are_credentials():
    kept = {"gen_ai.usage.input_tokens": 5, "user.id": "4111111111111111", "enduser.id": "ana@example.com"}
    secret = {"db.password": "hunter", "pin.cvv": 737, "http.request.header.authorization": [f"Token {drawn(30)}1"]}
    secret |= {"session.id": jwt(), "body": {"user": {"api_key": "abc"}}}
    masked = masker(patterns=[r"\w+@example\.com"]).attributes(kept | secret)
    assert {key for key, value in masked.items() if "[masked" in str(value)} == secret.keys()


def test_the_users_own_fields_and_patterns():
    mask = masker(["ssn", "home_address", "name"], [r"\b\d{3}-\d{2}-\d{4}\b", r"[0-9a-f]{4}"])
    record = {"SSN": 17, "homeAddress": {"street": ["1 } Way"]}, "name": "Jo", "filename": "x", "note": "\n078-05-1120"}
    for each in as_written([mask.text(text) for text in as_sent(json.dumps(record))]):
        assert {key for key, value in json.loads(each).items() if "[masked" not in str(value)} == {"filename"}
        assert "Way" not in each and mask.text(each) == each
    assert re.fullmatch(r"name: \[masked field \w+\]\nage: 5", mask.text("name: Jo Smith\nage: 5"))


def test_a_value_that_goes_on_past_a_cut_is_masked_whole():
    text = json.dumps({"patients": [{"who": f"patient {nth}"} for nth in range(PIECE_LENGTH)], "ward": 5})
    assert re.fullmatch(r'\{"patients": "\[masked field \w+\]", "ward": 5\}', masker(["patients"]).text(text))


@given(st.lists(st.tuples(st.sampled_from([*SECRETS, *((text, None) for text in HARMLESS)]), st.integers(0, 3000))))
def test_a_growing_prompt_is_masked_as_each_message_is_alone(turns):
    mask, prompt = masker(), []
    for (frame, secret), padding in turns[:12]:
        prompt.append({"pad": "word " * padding, "content": frame.format(secret) if secret else frame})
        alone = [json.loads(masker().text(json.dumps(message))) for message in prompt[-3:]]
        assert json.loads(mask.text(json.dumps(prompt)))[-3:] == alone


@pytest.mark.parametrize("seed", range(5))
def test_a_long_prompt_that_grows_or_changes_is_masked_as_if_it_were_new(seed):
    local, mask = random.Random(seed), masker(["patients"])
    samples = [frame.format(secret) for frame, secret in SECRETS]
    patients = [{"who": "é" * 3000}] * 4  # one secret that has cuts in it
    prompt = [{"content": f"{nth} " * 4000} for nth in range(12)]
    for _ in range(20):
        message = local.choice(
            [{"content": local.choice(samples)}, {"content": "word " * 3000}] * 3 + [{"patients": patients}]
        )
        prompt.insert(local.choice([len(prompt), len(prompt), local.randrange(len(prompt))]), message)
        text = json.dumps(prompt, ensure_ascii=False)
        assert mask.text(text) == masker(["patients"]).text(text)
    assert "[masked " in mask.text(text)


WORDS = ["password", "token", "api_key", "Bearer ", "://a:", "@", ":", "=", '"', "'", "\\", "\n", " ", ",", "}", "é"]


@given(st.lists(st.lists(st.sampled_from([*WORDS, "hunter22", "4111111111111111"])).map("".join), max_size=4))
def test_json_stays_json_whatever_its_texts_hold(texts):
    assert len(json.loads(masker().text(json.dumps(texts)))) == len(texts)


def test_ruling_out_many_texts_at_once_changes_no_mask():
    local = random.Random(22)
    samples = [frame.format(secret) for frame, secret in SECRETS] + ["""curl -d '{"a": 1}' -u ana:hunter example.com"""]
    texts = [*samples, *(json.dumps([{"role": "user", "content": sample}, {"id": 1}]) for sample in samples)]
    for _ in range(2000):
        text, at = local.choice(samples), local.randrange(40)
        texts.append(local.choice([text[:at], text[at:], text[:at] + local.choice(['{"a', "\\", "\n"]) + text[at:]]))
    local.shuffle(texts)
    alone, together = masker(fields=["iban"]), masker(fields=["iban"])
    for start in range(0, len(texts), 20):
        together.rule_out(texts[start : start + 20])
    assert list(map(together.text, texts)) == list(map(alone.text, texts))
