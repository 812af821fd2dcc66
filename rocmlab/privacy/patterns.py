"""What private details look like in text.

Every repeat is bounded, or can start only once in a run of its characters, so matching takes linear time.
"""

from __future__ import annotations

import builtins
import keyword
import re
import sys
from string import ascii_lowercase

from rocmlab.ops import operators

SECRET = "REDACTED"  # what stands in for a secret

_SEP = r"(?:\\{1,8}?|/{1,2})"  # between folders; a repr doubles each backslash, and JSON does so again
# A character that can be part of a user's name.
_NAME_CHAR = r"[^\s\\/:;,*?\"'`<>|=()\[\]{}$%&]"
# A letter beyond ASCII, as a repr, JSON, a compiler or a URL writes it. \x86 alone is a folder.
_ESCAPED = (
    r"(?:\\{1,4}(?:x[89a-f][0-9a-f](?<!\w\\x86)|u[0-9a-f]{4}|[23][0-7]{2})|%[289A-F][0-9A-F](?<!%2[^0]))"
)
# One word of a user's name, which may hold an apostrophe.
_WORD = rf"(?:{_NAME_CHAR}|{_ESCAPED}){{1,64}}(?:'{_NAME_CHAR}{{1,32}})?"
# Where a path can begin: not inside another, but after an escape, -I or -L, a URL's scheme or a colour code.
_PATH_START = r"(?:(?<![\w.~\\/-])|(?<=\\[nt])|(?<=-[IL])|(?<=://)|(?<=\[\dm)|(?<=\d\dm))"
# After <scratch> or ${ROOT} a path only goes on, and ~ in its place would read as part of that word.
_ROOT_START = rf"(?<![a-z]>)(?<![}})]){_PATH_START}"
# What follows is not the name of a file.
_NO_FILE = r"(?![\w.-]{1,64}\.(?:py|ipynb|sh|c|cpp|h|hpp|so|txt|log|out|jsonl?|ya?ml|pth?|csv)(?![\w./-]))"
_HOST = r"[A-Za-z0-9][\w.-]{0,62}"
_LOGIN = r"[^\W\d][\w.-]{0,31}"

# The folder that holds the home folders: on a Windows drive, and on a network share.
_WINDOWS_HOMES = (
    rf"(?:(?<![A-Za-z])[A-Za-z]:|(?<=-[IL]|\\n)[A-Za-z]:|(?<=[/-]I)[A-Z]:|{_PATH_START}(?:/mnt|/cygdrive)?/[a-z])"
    rf"{_SEP}(?i:Users|Documents and Settings){_SEP}"
)
_SHARED_HOMES = (
    rf"(?<![\w\\:/])(?:\\{{2,8}}|//){_HOST}\$?(?:{_SEP}[\w$.-]{{1,64}})?{_SEP}(?i:users|homes?)\$?{_SEP}"
)
# Large sites sort their users: by domain, by kind, by number or by first letter.
_USER_GROUP = (
    r"(?:(?:(?!USER\b)[A-Z][A-Z-]{1,14}|(?:[\w-]{1,32}\.){1,4}(?i:com|org|net|edu|gov|local|lan|internal)"
    r"|(?:[\w-]{1,32}\.){2,4}[a-z]{2}|users|people|staff|students|local|corp|domain|project_?\d{1,12}|\d{1,6})"
    rf"{_SEP}|{'|'.join(f'{letter}/(?={letter}[a-z0-9])' for letter in ascii_lowercase)}){_NO_FILE}"
)
_POSIX_HOMES = rf"(?:/[\w.-]{{1,32}}){{0,3}}?/(?:home\d?|homes|Users){_SEP}(?:{_USER_GROUP}){{0,2}}"
# Up to three folders above /users or /scratch, unless they show that it is a program's path.
_MOUNT = r"(?:/(?!(?:home\d?|homes|Users|opt|usr|app|api|src|v\d)/)[\w.-]{1,32}){0,3}"
# A space belongs to the name only when the path goes on after it, or the next word looks like a surname.
_WINDOWS_USER = (
    rf"{_WORD}(?:(?: {_WORD}){{1,3}}(?=[\\>\"]|/\w)|(?: [A-ZÀ-Þ][a-zß-ÿ]{{1,31}}){{1,2}}(?![\w:]))?"
)
_POSIX_USER = rf"{_WORD}(?:(?: [A-ZÀ-Þ]{_NAME_CHAR}{{0,31}}){{1,2}}(?=/))?"
# Each matches a whole home folder, and gives its user's `name`. The one for Windows comes first.
HOME_PATTERNS = (
    re.compile(rf"(?:{_WINDOWS_HOMES}|{_SHARED_HOMES})(?P<name>{_WINDOWS_USER})(?<![.!#])"),
    re.compile(
        rf"(?:{_ROOT_START}{_POSIX_HOMES}|(?<![\w\\])\\{{1,4}}Users{_SEP})(?P<name>{_POSIX_USER})(?<![.!#])"
    ),
    re.compile(rf"{_ROOT_START}/(?P<name>root)(?![\w.-])"),
)

# `NAME: ` also begins a shell's complaint about a command or a variable of that name.
_NO_COMPLAINT = r"(?!command not found|not found|unbound variable|parameter n|No such file|Permission denied)"
# What follows is neither code, nor the first word of a sentence.
_A_NAME = r"(?![\w.]{1,64}[(\[]|str\b|(?<=[ \t])[A-Za-z]{1,24} [a-z])"
_NODE = rf"{_HOST}(?:\[[\d,-]{{1,256}}\][\w.-]{{0,32}}){{0,2}}"
_NODES = rf"{_NODE}(?:,{_NODE}){{0,63}}"  # Slurm's lists: a[01-04,09],b
_NUMBERED_HOST = rf"(?=[\w.-]{{1,62}}\d){_HOST}"
_IPV4 = r"\d{1,3}(?:\.\d{1,3}){3}(?!\w|\.\w)"
# Places that hold a `user` or a `host`, whatever it is called. A `folder` is most likely a user's.
IDENTITY_PATTERNS = tuple(
    re.compile(pattern, re.MULTILINE)
    for pattern in (
        # A shell's prompt, and the target of ssh or scp.
        rf"(?<![\w.-])(?!git@)(?P<user>{_LOGIN})@(?!sha256:)(?P<host>{_HOST})"
        r"(?=:[~/ ]|:\w{1,64}[$#]| [~/]| MINGW| [\w.-]{1,64}(?:\]| ?[%$] ))",
        rf"\b(?:ssh|scp) (?!git@)(?P<user>{_LOGIN})@(?P<host>{_HOST})",
        # Variables and messages that name a user.
        r"\b(?:USER|USERNAME|LOGNAME|SUDO_USER|SLURM_JOB_USER)['\"]?(?:=|: )['\"]?"
        rf"{_NO_COMPLAINT}{_A_NAME}(?P<user>{_LOGIN})",
        r"(?:\btorchinductor_|\bpytest-of-|\buid=\d{1,10}\(|/run/media/|\bUserId=|\[sudo\] password for )"
        rf"(?P<user>{_LOGIN})",
        rf"(?:\b[Ll]ogged in as:? |://wandb\.ai/(?!authorize|site|settings))(?P<user>{_LOGIN})",
        rf"[Ll]ogged in as: {_LOGIN} \((?P<user>{_LOGIN})\)",
        # Paths that name a user, but that ~ cannot replace.
        rf"(?<=[>}})]){_POSIX_HOMES}(?P<user>{_LOGIN})",
        rf"{_PATH_START}{_MOUNT}/users/(?:{_USER_GROUP})?{_NO_FILE}(?P<user>{_LOGIN})(?<!\.)",
        rf"{_PATH_START}{_MOUNT}/scratch\d?/(?:{_USER_GROUP}){{0,2}}{_NO_FILE}(?P<folder>{_LOGIN})(?<!\.)",
        # Variables, flags and logs that name a host.
        r"\b(?:HOSTNAME|COMPUTERNAME|USERDOMAIN|MASTER_ADDR|[Hh]ost ?[Nn]ame|Local host)"
        rf"['\"]?(?:=| {{0,24}}: {{1,24}})['\"]?{_A_NAME}(?P<host>{_HOST})",
        rf"(?:--(?:master[-_]addr|rdzv[-_]endpoint)[ =]|\btcp://){_A_NAME}(?P<host>{_HOST})",
        rf"^ {{1,8}}host {{2,12}}: (?P<host>{_HOST})",  # torchrun
        # uname -a
        rf"\bLinux (?!version|kernel)(?P<host>{_HOST}) \d{{1,2}}\.\d{{1,3}}\.\d{{1,3}}\S{{0,64}} #",
        rf"(?<![\w.-])(?P<host>{_HOST}):\d{{1,8}}:\d{{1,8}} \[\d{{1,3}}\] ",  # NCCL and RCCL
        rf"\d\d:\d\d:\d\d\S{{0,14}} (?P<host>{_HOST}) (?:kernel|[\w-]{{1,32}}\[\d{{1,8}}\]): ",  # the journal
        r"(?<![^\s\"'=(])\\{2,8}(?P<host>[A-Za-z0-9][\w.-]{2,62})\\{1,4}[\w$]{2}(?<!\\x\w)",  # UNC
        # Slurm, PBS and MPI
        r"\b(?:(?:SLURMD?|PBS)_[A-Z_]{0,16}(?:NODELIST|NODENAME|HOST|CLUSTER_NAME|ADDR)|NodeList|NodeName"
        rf"|BatchHost)['\"]?(?:=|: ['\"])['\"]?(?P<host>{_NODES})",
        rf"\bsrun: (?:error: )?(?P<host>{_NODES}): tasks? \d",
        rf"\b(?:(?:JOB|STEP) [\w.+]{{1,32}} ON|Node failure on|salloc: Nodes) (?P<host>{_NODES})",
        rf"\b(?:slurmstepd-|on (?:node|host) (?=[A-Za-z]))(?P<host>{_NUMBERED_HOST})(?<!\.)",
        rf"\[(?P<host>{_HOST})(?::\d{{1,8}}){{1,3}}\] (?=\*\*\* |\[ ?\d{{1,3}}\] |Signal|Caught signal)",
        # Addresses. Four numbers alone may be a version, so they need a sign of being an address.
        r"(?:(?<=://)|(?<=@)|(?i:(?<![a-z])(?:ip|inet|addr(?:ess)?|peer|host)['\"]?[=: ]{1,2}['\"]?)"
        r"|(?<![\w.])(?=[\d.]{7,15}(?::\d|<\d|'?, \d{2,5}\))|192\.168\.|172\.(?:1[6-9]|2\d|3[01])\.))"
        rf"(?P<host>{_IPV4})",
        r"(?<![\w\])])\[(?P<host>[0-9a-fA-F]{0,4}(?::[0-9a-fA-F.]{0,15}){2,7}(?:%\w{1,16})?"
        rf"|(?!(?:rank|default)\d){_NO_FILE}{_HOST})\]:\d{{2,5}}(?![\w.:%/])",
    )
)
# A user or a host with one of these names identifies nobody.
ANONYMOUS_NAME = re.compile(
    r"(?i)localhost|wsl(\.localhost)?|(::ffff:)?127\.[\d.]+|0\.0\.0\.0|::1?|none|user|host"
)
# Where text names software. A host is often called after what it runs.
SOFTWARE_NAMES = re.compile(
    r"-packages[\\/]{1,8}(\w{1,64})"
    r"|\b(?:apt|apt-get|dnf|yum|zypper|pip3?|conda|mamba) install((?: [\w.+=-]{1,64}){1,32})"
)

# The parts of a secret's value: in quotes or bare, but not an expression that computes it.
_QUOTED = r"(?<=\")[^\"\n]{1,512}(?=\")|(?<=')[^'\n]{1,512}(?=')"
_NOT_CODE = r"(?!(?:None|True|False|null|true|false)\b|[\w.]{1,64}[(\[]|[$={%])"
_BARE_CHAR = r"[^\s\"'<>&,;)\\]"
_VALUE = rf"[\"']?{_NO_COMPLAINT}(?P<secret>{_QUOTED}|{_NOT_CODE}{_BARE_CHAR}+)"
# What follows is not a plain word or a small number.
_NO_WORD = r"(?![\"']?(?:[A-Z]?[a-z_./]{1,24}|[A-Z_]{1,24}|\d)\d{0,3}(?![\w+/=.-]))"
# What follows is at least 16 characters long, has a digit, and is no snake_case name.
_RANDOM = r"(?=[\"']?(?=[\w+/=-]{16})(?![a-z_-]{1,64}\d{0,4}(?![\w+/=-]))[\w+/=-]{0,64}?\d)"
_ASSIGNMENT = r"\\?[\"']?\]?(?: ?= ?|: ?)\\?"
# Each gives its `secret`. The first two know a token and a private key by their own form; most of the others
# go by what stands before it.
SECRET_PATTERNS = tuple(
    re.compile(pattern)
    for pattern in (
        r"(?:(?<![A-Za-z0-9])|(?<=\\n))(?P<secret>hf_[A-Za-z0-9]{16,}|gh[pousr]_[A-Za-z0-9]{16,}"
        r"|github_pat_\w{16,}|(?:sk|glpat|xox[abprs])-[\w-]{16,}|pypi-AgE[\w-]{16,}|AIza[\w-]{30,}"
        r"|A[KS]IA[A-Z0-9]{16}|(?<![_-])eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*"
        r"|(?:GPU|MIG)-[0-9a-fA-F]{8}[0-9a-fA-F-]{4,})",
        r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----\s{0,4}(?P<secret>[\w+/=\s\\]*[\w+/=])",
        # An HTTP header, the login in a URL, and a URL's query.
        r"(?i:\bBearer|\bAuthorization[\"']?: [\"']?(?:Basic|token)) "
        r"(?![a-z]{1,15}\.?(?![\w.~+/=-]))(?P<secret>[\w.~+/=-]{6,})",
        r"://(?!git@)(?P<secret>[^\s/\"'<>@:]{1,256}(?::[^\s/\"'<>]{0,512})?)(?=@[\w\[])",
        r"(?i:[?&;](?:\w{0,16}token|\w{0,8}key|sig|(?:x-amz-)?(?:signature|credential|security-token)))="
        rf"(?P<secret>{_BARE_CHAR}+)",
        # A variable whose name says that it is secret.
        r"(?<![A-Z])(?:TOKEN|SECRET|CREDENTIALS?|(?:API|ACCESS|SECRET|PRIVATE)_?KEY|(?<=_)(?:PASS|PWD|PAT))"
        rf"{_ASSIGNMENT}{_VALUE}",
        # A dictionary has keys too: they are words, and these are not.
        rf"_(?:KEY|AUTH)(?:_?\d{{1,2}}|_ID)?{_ASSIGNMENT}{_NO_WORD}{_VALUE}",
        rf"(?:[_-]key|[a-z]Key)(?:{_ASSIGNMENT}| ){_RANDOM}{_VALUE}",
        # A setting with such a name, in any case.
        rf"(?i:passw(?:or)?d|passphrase|api[_-]?key|(?:secret|access)_key|client_secret"
        rf"|(?:auth|access|api|hf|hub|refresh|session)[_-]token){_ASSIGNMENT}{_VALUE}",
        # A tokenizer has tokens too, and so has a compiler's error.
        rf"(?<![\w-])(?:token|secret)(?:[\"']: ?| ?= ?)(?=[\"']?[\w-]{{8}}){_VALUE}",
        # A flag with such a name.
        rf"--(?:[a-z]{{1,12}}[-_]){{0,2}}(?:token|password|api[-_]key|secret)[ =](?!-){_VALUE}",
        # What was asked of a model, and the address of a run on Weights & Biases.
        r"(?i:(?<![a-z])prompts?)[\"']?(?: ?= ?|: )\[?[\"']?"
        rf"(?P<secret>{_QUOTED}|(?<![\"'\[])(?!str\b|[\"'\[]){_NOT_CODE}[^\W\d]+[ ,][^\n]{{1,2000}})",
        r"://wandb\.ai/[\w.-]{1,64}/(?P<secret>[\w./-]{1,200})",
        # A serial number.
        r"(?i:(?<![a-z])(?:serial(?:[ _]?(?:number|no))?|unique[ _]id|uuid))[\"']?[ \t]{0,40}[:=][ \t]{0,40}"
        r"[\"']?(?=[\w-]{0,40}\d)(?P<secret>[\w-]{6,})",
        # An e-mail address.
        r"(?<![\w.+:/-])(?!git@)(?P<secret>[\w.+-]{1,64}@[A-Za-z][\w-]{0,62}(?:\.[\w-]{1,62}){0,4}"
        r"\.(?!so\b|py\b)[a-z]{2,8})(?![\w:(.-]\w|\w)",
    )
)

# A user or host with one of these names is hidden only where a name must stand: in a path, a prompt.
_COMMON_WORDS = """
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
    amdgpu dkms libs sdk core runtime devel base latest nightly vllm comfy comfyui llama ollama stable
    project projects code cache logs jobs runs outputs results datasets checkpoints
"""
_OPERATOR_WORDS = [
    word for op in operators().values() for word in (op.name, *(axis.name for axis in op.axes))
]
_ORDINARY_WORDS = frozenset(
    word.lower()
    for word in (
        *_COMMON_WORDS.split(),
        *_OPERATOR_WORDS,
        *keyword.kwlist,
        *dir(builtins),
        *sys.stdlib_module_names,
    )
    if word.isalnum()
)
_VERSIONED_SOFTWARE = (
    "rocm",
    "hip",
    "cuda",
    "torch",
    "pytorch",
    "python",
    "ubuntu",
    "debian",
    "fedora",
    "linux",
)
_TECHNICAL_WORD = re.compile(
    r".?|[ -~]{2}|\d+|gfx\w+|mi\d+[ax]?|[abhv][12]00|rx\d+\w*|(b?float|complex|python)\d+"
)


def is_ordinary(name: str) -> bool:
    """Return whether a name is made of such common words that it must not be sought in all text.

    rocm-dev, rocm-6.4 and gpu-node are ordinary. gpu-node-17 is not: it names one machine.
    """
    words = re.split(r"[-_.]", name.lower())
    if len(words) > 1:
        is_numbered = any(map(str.isdigit, words)) and words[0] not in _VERSIONED_SOFTWARE
        has_initials = any(len(word) < 3 and not word.isdigit() for word in words)
        if is_numbered or has_initials:
            return False
    return all(word in _ORDINARY_WORDS or _TECHNICAL_WORD.fullmatch(word) for word in words)
