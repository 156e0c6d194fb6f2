"""Inline PTX as calls that keep its protocols on the host: who must run it together, what it
touches, barriers' phases and copies in flight. Products and bulk copies move no data.
"""

import re

STATEMENT = re.compile(r'asm volatile\(((?:"[^"]*"\s*)+):(.*?):(.*?)(?:: "memory")?\);$', re.M)
OPERAND = re.compile(r'"[=+]?[a-z]"(?=\()')
PLANE = "meet_team((u64)__LINE__ << 32 | threadIdx.x / 32, 32, false);"
GROUP = "meet_team((u64)__LINE__ << 32 | threadIdx.x / 128, 128, false);"
# By a pattern of the instruction. `o` are its outputs, `i` its inputs, and `m` is the match.
PLAYED = {
    r"bar\.red": "{o[0]} = meet_team(1 + {i[0]}, {i[1]}, {i[2]});",
    r"bar\.sync (\d+), (\d+)": "meet_team(1 + {m[1]}, {m[2]}, false);",
    r"wgmma|setmaxnreg": GROUP,
    r"mma\.sync": PLANE,
    r"ldmatrix": "touch_chunk({i[0]}); " + PLANE,
    r"cp\.async\.bulk": "start_bulk_copy({i[0]}, {i[1]}, {i[2]});",
    r"cp\.async\.cg.*%2": "start_copy({i[0]}, {i[1]}, {i[2]});",
    r"cp\.async\.cg": "start_copy({i[0]}, {i[1]}, 16);",
    r"cp\.async\.commit_group": "commit_copies();",
    r"cp\.async\.wait_group (\d+)": "await_copies({m[1]});",
    r"cp\.async\.wait_all": "commit_copies(), await_copies(0);",
    r"mbarrier\.init.* (\d+);": "barrier_init({i[0]}, {m[1]});",
    r"expect_tx.* (\d+);": "barrier_arrive({i[0]}, {m[1]});",
    r"mbarrier\.arrive": "barrier_arrive({i[0]}, 0);",
    r"_wait\.parity": "{o[0]} = barrier_test({i[0]}, {i[1]});",
    r'^""|fence\.proxy': ";",
}


def played(source):
    def call(statement):
        text, *lists = statement.groups()
        o, i = ([part.strip(", ") for part in OPERAND.split(each)[1:]] for each in lists)
        for pattern, form in PLAYED.items():
            if m := re.search(pattern, text):
                return f"{{ {form.format(o=o, i=i, m=m)} }}"
        return statement[0]

    source = re.sub(r'asm\("cvt\.rn\.\w+x2.*"=r"\((\w+)\).*', r"\1 = 0;", source)
    return STATEMENT.sub(call, source).replace("__align__(64) TensorMap", "TensorMap")
