"""Finds the secrets in a command. A word is judged by its name, by its form, and by its letters.

No list of names is complete. So any value is a secret unless it reads as words, as numbers or as a path.
"""

import itertools
import re
import shlex
from collections.abc import Iterator, Sequence
from functools import lru_cache

PLACEHOLDER = re.compile(r"REDACTED-([0-9a-f]{8})")
# For each letter, those that follow it in 94% of the words of English and of programs.
_USUAL_PAIRS = {
    row[0] + letter
    for row in re.findall(
        r"\S+",
        "a:bcdgiklmnprstuvwxy b:aeilorsu c:acehiklorstu d:adeilorsu e:abcdefgilmnopqrstvwxy f:aefilorstu "
        "g:aehilnrsu h:aeiort i:abcdefglmnoprstvxz k:eis l:adeilostuy m:abdeimopsu n:acdefgiklnopstuv "
        "o:abcdfgiklmnoprstuvw p:aeiloprstuy q:u r:acdefgiklmnoprstuy s:acehilmopstuy t:acdefhilmoprstuy "
        "u:abcefilmnprst v:aeio w:aeinor x:eipt y:npst z:e",
    )
    for letter in row[2:]
}
SHORTEST_IN_COMMAND, SHORTEST_IN_MESSAGE = 8, 20  # that can be told from words by its letters

_PASSWORD = re.compile(
    r"\w*(passw(or)?ds?|passphrase|passcode|pwd)|pw|psk|pin|otp"
    r"|(?!(by|com|low|high|band|multi|one|two|single|\w*ward)pass)\w*pass"
)
_CREDENTIAL = re.compile(
    r"\w*(secret|credential|apikey|accesskey|authkey|token|webhook)|secrets|credentials|creds?|auth"
    r"|authorization|bearer|cookie|pat|jwt|sig|signature|dsn|login"
)
_OPENS_KEY = re.compile(
    r"api|access|private|auth|licen[cs]e|ssh|app|account|master|\w*crypt\w*|sign\w*|wandb|hf"
)
_OF_LANGUAGE = re.compile(
    r"max|min|num|n|per|[be]os|eo[dt]|pad|unk|mask|sep|cls|start|end|stop|special|placeholder|initializer|image|class"
)
_HARMLESS_START = re.compile(r"use|no|skip|disable|enable|num|max|min")
_HARMLESS_END = re.compile(
    r"file|path|dir|len|length|size|count|type|mode|stdin|sock|limit|budget|error|dim|name|method|at|k"
    r"|rate|ratio|prob|min|max"
)
# Their values name devices, hosts, accounts and modules, which are no words.
_OF_THE_SITE = re.compile(
    r"(?i)ifname|iface|interface|_if_|devices|hca|host|node|loadedmodules|preload|constraint|partition|gres"
    r"|hardware|uuid|affinity|mask|_pin_|cpu_?bind|^(activate|load)$|account(=|$)|reservation"
)

_NO_VALUE = re.compile(
    r"(?is)|true|false|yes|no|on|off|none|null|[01]|\{[a-z_]+\}"
    r"|\$|\$\{.*\}|\$\(.*|`.*|(?-i:\$([A-Z]+\d*|[A-Z\d]*_\w+))"  # the shell fills these in
)
_NUMBER = re.compile(
    r"\b0x[0-9a-fA-F]{,16}\b|(?<![A-Za-z0-9])(\d+(x\d+)+|\d+(\.\d*)?e[+-]?\d{1,3}\b|e[45]m[23][a-z]*)"
    r"|gfx\d{3,4}[a-c]?(?![A-Za-z0-9])"  # AMD's architectures
    r"|@\d+\b|(?<![A-Za-z0-9])[a-z]{1,4}\d+e?(?![A-Za-z0-9])"  # as in recall@10 and bs256_lr3e-4
)
_MODULE = re.compile(r"[A-Za-z][\w.+]{,15}([-/][\w.+]{1,15})*")
_OPTION = re.compile(r"--[A-Za-z][\w.-]*|-[A-Za-z]")
_PATH = re.compile(r"(~\w*|\.\.?|\$\{?\w+\}?|/?[a-z][a-z_.-]{2,}\d*)/[^+]*|.*\.[a-z][a-z0-9]{0,3}")
_NAME = r"""(?<![\w.-])[+~]{0,2}([\w.-]{1,80})\\?["']?[ \t]*(?:=>?|:(?!//))[ \t]*"""
_NAMED = re.compile(_NAME)
_QUOTED = re.compile(r"""(?s)(\\?["'])(.*?)(?<!\\)\1(?=\s*([,;&)}\]]|$)|\s)""")
_END_OF_VALUE = re.compile(r"""[,;&]\s*["']?[A-Za-z_][\w.-]+["']?\s*[=:]|\n|$""")
_USER = re.compile(r"(?:(?<![\w.%+-])\w[\w+]*://[^\s:/@]*|^[\w.%+-]+):(?!//|\d+/)(\S+)@(?=[\w\[])(?!sha256:)")
_TOKEN_AS_USER = re.compile(r"://([\w-]{16,})@")
_ASKS_FOR_PASSWORD = re.compile(r"sshpass|login|mysql\w*|kinit|--password-stdin")
_SCHEME = re.compile(r"\b(?:Bearer|Basic) ([\w.~+/=-]{8,})")
_WEBHOOK = re.compile(r"(?i)https?://[^\s/]*(?:hooks?[^\s/]*|\S*/(?:webhooks?|bot(?=\d)))/?(\S+)")


def secrets_in_words(words: Sequence[str], shortest: int = SHORTEST_IN_COMMAND) -> list[set[str]]:
    """Returns those of each word. A value may follow its name as a word of its own."""
    found: list[set[str]] = []
    loads_modules = False
    logs_in = any(map(_ASKS_FOR_PASSWORD.fullmatch, words))
    for before, word in itertools.pairwise(["", *words]):
        loads_modules = (loads_modules or before in ("load", "ml")) and bool(_MODULE.fullmatch(word))
        if loads_modules and re.search(r"[-/]", word):
            found.append(set())
            continue
        if re.fullmatch(r"-u\S+:.+", word) or (logs_in and re.fullmatch(r"-p.+", word)):
            before, word = word[:2], word[2:]
        if logs_in and before in ("-p", "echo"):
            before = "--password"
        # In a sentence, "the password is" names nothing.
        is_name = re.fullmatch(r"[\w.-]+", before) and (shortest == SHORTEST_IN_COMMAND or before[0] == "-")
        name = before if is_name and not _OPTION.fullmatch(word.partition("=")[0]) else ""
        found.append(set(secrets_in_value(word, name, shortest)))
    return found


def secrets_in_text(text: str, shortest: int = SHORTEST_IN_COMMAND) -> set[str]:
    """The text is a line of shell, or a message."""
    lexer = shlex.shlex(text, posix=True, punctuation_chars=shortest == SHORTEST_IN_COMMAND)
    lexer.whitespace_split, lexer.commenters = True, ""
    try:
        words = list(lexer)
    except ValueError:
        words = text.split()
    if sum(map(len, words)) == len(text) and len(words) == 1:
        words = text.split()
    return set(_SCHEME.findall(text)).union(*secrets_in_words(words, shortest))


@lru_cache(maxsize=4096)  # the results of a study repeat their words
def secrets_in_value(value: str, name: str = "", shortest: int = SHORTEST_IN_COMMAND) -> tuple[str, ...]:
    """`name` is that of the variable or the option whose value it is."""
    if is_secret_by_name(name, value):
        return (value,)
    found = [
        *_USER.findall(value),
        *_TOKEN_AS_USER.findall(value),
        *_WEBHOOK.findall(value),
        *_named_secrets(value),
    ]
    if re.fullmatch("-u|--(proxy-)?user", name) and ":" in value:
        found.append(value.partition(":")[2])
    if re.search(r"\s", value):
        found += secrets_in_text(value, shortest)
    elif not _OF_THE_SITE.search(name):
        rest = value
        for secret in filter(None, found):
            rest = rest.replace(secret, ",")
        found += [each if each in value else value for each in _unreadable(rest, shortest)]
    return tuple(each for each in found if not (PLACEHOLDER.search(each) or _NO_VALUE.fullmatch(each)))


def is_secret_by_name(name: str, value: str) -> bool:
    if _NO_VALUE.fullmatch(value) or PLACEHOLDER.search(value):
        return False
    words = _words_of(name)
    if names_credential(name):
        is_password = any(map(_PASSWORD.fullmatch, words))
        return is_password or not (re.fullmatch(r"\d{,5}(\.\d{,5})?", value) or _is_plain_path(value))
    # A key may be a column's name, and a token may be a word.
    is_doubtful = words[-1:] in (["key"], ["token"])
    return is_doubtful and not (
        re.fullmatch(r"\d{,9}|\W*[A-Za-z_./]*\d{,2}\W*", value) or _is_plain_path(value)
    )


def names_credential(name: str) -> bool:
    """By whole words: HF_TOKEN and --api-key do, but not TOKENIZERS_PARALLELISM or --text-key."""
    words = _words_of(name)
    if not words or name in ("PWD", "OLDPWD") or "pin" in words[:-1] or name.startswith("I_MPI_"):
        return False
    if _HARMLESS_START.fullmatch(words[0]) or _HARMLESS_END.fullmatch(words[-1]):
        return False
    if "token" in words and (any(map(_OF_LANGUAGE.fullmatch, words)) or words[0] == "token" != words[-1]):
        return False
    if "key" in words and (name.lower() == "--key" or any(map(_OPENS_KEY.fullmatch, words))):
        return True
    return any(_PASSWORD.fullmatch(word) or _CREDENTIAL.fullmatch(word) for word in words)


def _words_of(name: str) -> list[str]:
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def _named_secrets(text: str) -> Iterator[str]:
    """Finds secrets in NAME=value, in JSON, in Hydra's braces, in a URL's query, and in a header."""
    for named in _NAMED.finditer(text):
        rest = text[named.end() : named.end() + 2**14]
        if quoted := _QUOTED.match(rest):
            value = quoted[2]
        else:
            value = _END_OF_VALUE.split(rest, maxsplit=1)[0]
            before = text[: named.start()]
            for _ in range(sum(map(before.count, "{[")) - sum(map(before.count, "}]"))):
                value = re.sub(r"\s*[}\]]$", "", value)
            if re.search(r"\s", before) and not named[0].endswith(" "):  # one word of a line of shell
                continue
        if is_secret_by_name(named[1], value):
            yield value


def _unreadable(word: str, shortest: int) -> Iterator[str]:
    word = re.sub(r"@sha256:[0-9a-f]+$|\$\{[^}]*\}", "", word)  # an image's digest, or a variable
    name, value = "", re.sub(r"^(--?[\w.-]+|[\w.-]{3,})=", "", word)
    has_parts = re.search(r"""[/'"{\[(]|^[\w-]+[.:]\w+$|[,=]$""", value) or PLACEHOLDER.search(value)
    if not (has_parts or _PATH.fullmatch(value) or _OF_THE_SITE.search(word)) and _is_random(value, shortest):
        yield value
    for piece, separator in re.findall(r"""([^=,:;&?'"(){}\[\]]*)(.?)""", PLACEHOLDER.sub(",", word)):
        if _PATH.fullmatch(piece) and not piece.startswith("//"):
            # Names of folders often have a hash in them, but hardly ever in both cases.
            parts = [part for part in piece.split("/") if len(part) >= 16 and part.lower() != part]
        else:
            parts = (
                piece[2:].split("/")[1:] if piece.startswith("//") else [piece]
            )  # a URL's host is no secret
        if not _OF_THE_SITE.search(name):
            yield from (part for part in parts if _is_random(part, shortest))
        name = piece if separator == "=" else name


def _is_plain_path(value: str) -> bool:
    return bool(re.match(r"[~.]*/", value) and _PATH.fullmatch(value)) and not any(_unreadable(value, 8))


def _is_random(text: str, shortest: int) -> bool:
    """Adds up the evidence in bits, roughly: how much likelier each character is in a key than in a name."""
    if len(text) < shortest:
        return False
    text = _NUMBER.sub("0", text)
    if any(not each.isdecimal() for each in re.findall(r"(?i)[0-9a-f]{12,}", text)):
        return True
    bits = 3.0 * len(re.findall(r"(?<=\w)[!#$%^*@]|[!#%^](?=\w)", text))
    for run in re.findall(r"[A-Za-z0-9]+", text):
        parts = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", run)
        own = 2.0 * (len(parts) - 1) + 1.5 * len(re.findall(r"[a-z]\d+(?=[a-z])|^[a-z][A-Z]", run))
        for part in filter(str.isalpha, parts):
            pairs = list(map("".join, itertools.pairwise(part.lower())))
            unusual = sum(pair not in _USUAL_PAIRS for pair in pairs)
            own += 2.5 * unusual - 1.2 * (len(pairs) - unusual) + max(0, len(part) - 12)
        # Short runs are often abbreviations, and the words beside a key do not make it harmless.
        bits += max(0, own - (2.5 if len(run) >= 8 else 4.5 if len(run) > 3 else 6))
    is_on_a_hub = re.fullmatch(r"[A-Za-z][\w-]+/[\w.]+-[\w.-]+", text)  # such names are full of abbreviations
    return bits >= (15 if is_on_a_hub else 3)
