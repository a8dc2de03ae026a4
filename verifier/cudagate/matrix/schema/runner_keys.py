"""The keys of the `runners` list in matrix.yaml."""

from dataclasses import replace
from typing import Any

from cudagate.matrix.model import RunnerSettings
from cudagate.matrix.schema.cuda_keys import GPUS, VERSION, make_per_arch_parser
from cudagate.matrix.schema.document import YamlNode
from cudagate.matrix.schema.value_parsers import (
    LINE,
    Key,
    ValueParser,
    make_choice_parser,
    make_integer_parser,
    make_item_or_list_schema,
    make_list_parser,
    make_object_schema,
    make_regex_parser,
    read_keys,
)

# For each kind: its required keys, and its optional keys besides the common ones.
_KEYS_BY_KIND = {
    "local": ((), ()),
    "emulated": ((), ()),
    "ssh": (("host", "archs"), ("workdir", "options")),
    "slurm": (
        ("archs",),
        ("workdir", "options", "submit", "partition", "gres", "constraint", "queue_timeout"),
    ),
    "github": (("labels", "archs"), ()),
}
_COMMON_KEYS = ("kind", "name", "archs", "driver", "jobs", "timeout")

_KEYS = {
    "kind": Key(make_choice_parser(_KEYS_BY_KIND), "The runner type.", required=True),
    "name": Key(LINE, "The runner's name in results. Default: the host, or the kind."),
    "archs": Key(GPUS, "The GPU archs that it provides. Required for ssh, slurm and github."),
    "driver": Key(VERSION, "The runner's driver version; for emulated, the version to report."),
    "jobs": Key(make_integer_parser(1), "How many jobs it runs at once."),
    "timeout": Key(make_integer_parser(1), "Seconds for one job. Default: `test.timeout`."),
    "host": Key(
        make_regex_parser(
            r"[^-\s]\S*", "a host", "specify the host as passed to `ssh`, without options"
        ),
        "ssh: the host, as named in your ssh config.",
    ),
    "workdir": Key(LINE, "ssh, slurm: the directory for jobs on the runner."),
    "options": Key(make_list_parser(LINE), "ssh, slurm: more arguments for ssh, srun or sbatch."),
    "submit": Key(
        make_choice_parser(("srun", "sbatch")), "slurm: how jobs are sent. Default: srun."
    ),
    "queue_timeout": Key(
        make_integer_parser(1), "slurm: seconds that a job may wait. Default: 3600."
    ),
    "partition": Key(LINE, "slurm: the partition."),
    "gres": Key(make_per_arch_parser(LINE), "slurm: the GRES, one for all or by arch."),
    "constraint": Key(
        make_per_arch_parser(LINE), "slurm: the node feature, one for all or by arch."
    ),
    "labels": Key(
        make_per_arch_parser(make_list_parser(LINE)),
        "github: the runner labels, one list or by arch.",
    ),
}


def _read_runner(node: YamlNode) -> RunnerSettings:
    values: dict[str, Any]
    values = (
        read_keys(node, _KEYS)
        if node.is_mapping
        else {"kind": make_choice_parser(_KEYS_BY_KIND).read(node)}
    )
    kind = values["kind"]
    required_keys, optional_keys = _KEYS_BY_KIND[kind]
    for name in values.keys() - {*_COMMON_KEYS, *required_keys, *optional_keys}:
        raise node.make_error(
            f"a {kind} runner does not accept `{name}`", "remove the key, or change `kind`"
        )
    arch_mappings = [
        values[name].by_arch for name in ("gres", "constraint", "labels") if name in values
    ]
    if declared_archs := sorted({arch for mapping in arch_mappings for arch in mapping}):
        values.setdefault("archs", tuple(declared_archs))
    for name in required_keys:
        if name not in values:
            raise node.make_error(
                f"a {kind} runner requires `{name}`", f"add the key: {_KEYS[name].description}"
            )
    return RunnerSettings(**values)


def _read_runners(node: YamlNode) -> tuple[RunnerSettings, ...]:
    runners: dict[str, RunnerSettings] = {}
    for position, item in enumerate(node.get_items(), 1):
        runner = _read_runner(item)
        if runner.name in runners:
            raise item.make_error(
                f"two runners are named {runner.name!r}", "rename one of the runners"
            )
        name = runner.name or runner.host or runner.kind
        name = f"{name}-{position}" if name in runners else name
        runners[name] = replace(runner, name=name)
    return tuple(runners.values())


RUNNERS = ValueParser(
    _read_runners,
    make_item_or_list_schema({"anyOf": [{"enum": list(_KEYS_BY_KIND)}, make_object_schema(_KEYS)]}),
)
