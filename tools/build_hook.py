"""Hatch's hook, which puts the native modules into the wheel."""

import runpy
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CoreHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        builder = runpy.run_path(str(root / "tools/build_core.py"))
        output = root / ("python" if version == "editable" else "_build") / "monarch_rdma"
        try:
            builder["build"](output)
        except builder["BuildError"] as error:
            self.app.abort(str(error))
        if version != "editable":
            build_data["force_include"] |= {str(output / name): f"monarch_rdma/{name}" for name in builder["MODULES"]}
        build_data["pure_python"] = False
        build_data["tag"] = "cp310-abi3-" + sysconfig.get_platform().replace("-", "_")
