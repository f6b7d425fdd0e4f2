"""Hatch's hook, which puts the native module into the wheel."""

import runpy
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CoreHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root, name = Path(self.root), "monarch_rdma/_core.abi3.so"
        builder = runpy.run_path(str(root / "tools/build_core.py"))
        output = root / ("python" if version == "editable" else "_build") / name
        try:
            builder["build"](output)
        except builder["BuildError"] as error:
            self.app.abort(str(error))
        if version != "editable":
            build_data["force_include"][str(output)] = name
        build_data["pure_python"] = False
        build_data["tag"] = "cp310-abi3-" + sysconfig.get_platform().replace("-", "_")
