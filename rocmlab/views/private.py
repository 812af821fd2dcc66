"""What private details look like in text.

Every repeat is bounded, or can start only once in a run of its characters, so matching takes linear time.
"""

from __future__ import annotations

import builtins
import keyword
import re
import sys

from rocmlab.ops import operators

_SEP = r"(?:\\{1,8}|/{1,2})"  # a repr doubles each backslash, and JSON doubles them again
_NAME = r"[^\s\\/:;,*?\"'`<>|=()\[\]{}$%&]"
_WORD = rf"{_NAME}{{1,64}}(?:'{_NAME}{{1,32}})?"
_START = r"(?:(?<![\w.~\\/-])|(?<=\\[nt])|(?<=-[IL])|(?<=://)|(?<=\[\dm)|(?<=\d\dm))"
_HOST = r"[A-Za-z0-9][\w.-]{0,62}"
_LOGIN = r"[^\W\d][\w.-]{0,31}"

_WINDOWS = (
    rf"(?:(?<![A-Za-z])[A-Za-z]:|(?<=-[IL]|\\n)[A-Za-z]:|(?<=[/-]I)[A-Z]:|{_START}(?:/mnt|/cygdrive)?/[a-z])"
    rf"{_SEP}(?i:Users|Documents and Settings){_SEP}"
)
_SHARE = rf"(?<![\w\\:/])(?:\\{{2,8}}|//){_HOST}\$?(?:{_SEP}[\w$.-]{{1,64}})?{_SEP}(?i:users|homes?)\$?{_SEP}"
_POSIX = rf"(?:{_START}(?:/[\w.-]{{1,32}}){{0,3}}/(?:home\d?|homes|Users)|(?<![\w\\])\\{{1,4}}Users){_SEP}"
# A space belongs to the name only when the path goes on after it, or the next word looks like a surname.
_SPACED = rf"{_WORD}(?:(?: {_WORD}){{1,3}}(?=[\\>\"]|/\w)|(?: [A-ZÀ-Þ][a-zß-ÿ]{{1,31}}){{1,2}}(?![\w:]))?"
_UNSPACED = rf"{_WORD}(?:(?: [A-ZÀ-Þ]{_NAME}{{0,31}}){{1,2}}(?=/))?"
HOMES = (
    re.compile(rf"(?:{_WINDOWS}|{_SHARE})(?P<name>{_SPACED})(?<![.!])"),
    re.compile(rf"{_POSIX}(?P<name>{_UNSPACED})(?<![.!])"),
    re.compile(rf"{_START}/(?P<name>root)(?![\w.-])"),
)

# Places that hold a `user` or a `host`, whatever it is called.
IDENTITIES = tuple(
    re.compile(pattern, re.MULTILINE)
    for pattern in (
        rf"(?<![\w.-])(?!git@)(?P<user>{_LOGIN})@(?!sha256:)(?P<host>{_HOST})"
        r"(?=:[~/ ]|:\w{1,64}[$#]| [~/]| MINGW| [\w.-]{1,64}(?:\]| ?[%$] ))",
        rf"\b(?:ssh|scp) (?!git@)(?P<user>{_LOGIN})@(?P<host>{_HOST})",
        rf"\b(?:USER|USERNAME|LOGNAME|SUDO_USER|SLURM_JOB_USER)['\"]?(?:=|: )['\"]?(?P<user>{_LOGIN})",
        rf"(?:\btorchinductor_|\bpytest-of-|\buid=\d{{1,10}}\(|/run/media/)(?P<user>{_LOGIN})",
        r"\b(?:HOSTNAME|COMPUTERNAME|USERDOMAIN|SLURMD_NODENAME|MASTER_ADDR|[Hh]ost ?[Nn]ame)"
        rf"['\"]?(?:=| {{0,24}}: {{1,24}})['\"]?(?P<host>{_HOST})",
        rf"^ {{1,8}}host {{2,12}}: (?P<host>{_HOST})",  # torchrun
        # uname -a
        rf"\bLinux (?!version|kernel)(?P<host>{_HOST}) \d{{1,2}}\.\d{{1,3}}\.\d{{1,3}}\S{{0,64}} #",
        rf"(?<![\w.-])(?P<host>{_HOST}):\d{{1,8}}:\d{{1,8}} \[\d{{1,3}}\] ",  # NCCL and RCCL
        rf"\d\d:\d\d:\d\d\S{{0,14}} (?P<host>{_HOST}) (?:kernel|[\w-]{{1,32}}\[\d{{1,8}}\]): ",  # the journal
        r"(?<![^\s\"'=(])\\{2,8}(?P<host>[A-Za-z0-9][\w.-]{2,62})\\{1,4}[\w$]{2}(?<!\\x\w)",  # UNC
        r"(?:(?<=://)|(?<=@)|(?<![\w.])(?=[\d.]{7,15}:\d))(?P<host>\d{1,3}(?:\.\d{1,3}){3})(?![\w.])",
    )
)
NOBODY = re.compile(r"(?i)localhost|wsl(\.localhost)?|127\.[\d.]+|0\.0\.0\.0|none|user|host")

_QUOTED = r"(?<=\")[^\"\n]{1,512}(?=\")|(?<=')[^'\n]{1,512}(?=')"
_NOT_CODE = r"(?!(?:None|True|False|null|true|false)\b|[\w.]{1,64}[(\[]|[$={%])"
_BARE = r"[^\s\"'<>&,;)\\]"
_VALUE = rf"[\"']?(?P<secret>{_QUOTED}|{_NOT_CODE}{_BARE}+)"
_GIVEN = r"\\?[\"']?\]?(?: ?= ?|: ?)\\?"
# Each gives its `secret`. The first two alone are recognised by their own form.
SECRETS = tuple(
    re.compile(pattern)
    for pattern in (
        r"(?:(?<![A-Za-z0-9])|(?<=\\n))(?P<secret>hf_[A-Za-z0-9]{16,}|gh[pousr]_[A-Za-z0-9]{16,}"
        r"|github_pat_\w{16,}|(?:sk|glpat|xox[abprs])-[\w-]{16,}|pypi-AgE[\w-]{16,}|AIza[\w-]{30,}"
        r"|A[KS]IA[A-Z0-9]{16}|(?<![_-])eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*"
        r"|(?:GPU|MIG)-[0-9a-fA-F]{8}[0-9a-fA-F-]{4,})",
        r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----\s{0,4}(?P<secret>[\w+/=\s\\]*[\w+/=])",
        r"(?i:\bBearer|\bAuthorization[\"']?: [\"']?(?:Basic|token)) "
        r"(?![a-z]{1,15}\.?(?![\w.~+/=-]))(?P<secret>[\w.~+/=-]{6,})",
        r"://(?!git@)(?P<secret>[^\s/\"'<>@:]{1,256}(?::[^\s/\"'<>]{0,512})?)(?=@[\w\[])",
        r"(?i:[?&;](?:\w{0,16}token|\w{0,8}key|sig|(?:x-amz-)?(?:signature|credential|security-token)))="
        rf"(?P<secret>{_BARE}+)",
        rf"(?<![A-Z])(?:TOKEN|SECRET|(?:API|ACCESS|SECRET|PRIVATE)_?KEY|(?<=_)(?:PASS|PAT)){_GIVEN}{_VALUE}",
        rf"(?i:passw(?:or)?d|passphrase|api[_-]?key|(?:secret|access)_key|client_secret"
        rf"|(?:auth|access|api|hf|hub|refresh|session)[_-]token){_GIVEN}{_VALUE}",
        # A tokenizer has tokens too, and so has a compiler's error.
        rf"(?<![\w-])(?:token|secret)(?:[\"']: ?| ?= ?)(?=[\"']?[\w-]{{8}}){_VALUE}",
        rf"--(?:[a-z]{{1,12}}[-_]){{0,2}}(?:token|password|api[-_]key|secret)[ =](?!-){_VALUE}",
        r"(?i:(?<![a-z])(?:serial(?:[ _]?(?:number|no))?|unique[ _]id|uuid))[\"']?[ \t]{0,40}[:=][ \t]{0,40}"
        r"[\"']?(?=[\w-]{0,40}\d)(?P<secret>[\w-]{6,})",
        r"(?<![\w.+:/-])(?!git@)(?P<secret>[\w.+-]{1,64}@[A-Za-z][\w-]{0,62}(?:\.[\w-]{1,62}){0,4}"
        r"\.(?!so\b|py\b)[a-z]{2,8})(?![\w:(.-]\w|\w)",
    )
)

# A user or host with one of these names is hidden only where a name must stand: in a path, a prompt.
_WORDS = """
    root user users test tests testing admin administrator guest default public shared owner dev developer
    build builder runner worker work workspace home host node server desktop laptop main master local lab
    app apps data docker container ubuntu debian fedora arch linux windows python conda venv jupyter notebook
    torch pytorch rocm rocmlab hip amd radeon instinct nvidia intel cuda cudnn miopen magma triton gpu cpu
    native vendor model models train training eval batch linalg norm functional backends
    weight bias mean var std grad kernel shape dtype device
    layout mode values normal offset constant huge nan inf seed double half tensor output result error
    wrong pass crash timeout run case check budget log script env environ lib bin src tmp opt usr name
    the and all one new old out ref got want true false none contiguous uniform rand randn generator
    system service agent machine computer compute cluster login demo temp info debug version memory
"""
_OF_OPERATORS = [word for op in operators().values() for word in (op.name, *(axis.name for axis in op.axes))]
_ORDINARY = frozenset(
    word.lower()
    for word in (*_WORDS.split(), *_OF_OPERATORS, *keyword.kwlist, *dir(builtins), *sys.stdlib_module_names)
    if word.isalnum()
)
_TECHNICAL = re.compile(r".{0,2}|\d+|gfx\w+|mi\d+[ax]?|[abhv][12]00|rx\d+\w*|(b?float|complex|python)\d+")


def is_ordinary(name: str) -> bool:
    return name.lower() in _ORDINARY or bool(_TECHNICAL.fullmatch(name.lower()))
