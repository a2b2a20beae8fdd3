"""Builds the client alone, with neither a compiler nor CMake."""

import runpy
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]


class Metadata(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        whole = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        for key in "requires-python", "dependencies", "scripts":
            metadata[key] = whole[key]
        # The other extras are for the trainer.
        metadata["optional-dependencies"] = {"chat": whole["optional-dependencies"]["chat"]}
        # At an equal version, pip would keep the client when it is asked for the whole.
        version = runpy.run_path(str(HERE / "lockstep/_version.py"))["__version__"]
        metadata["version"] = f"{version}+client"


class Descriptors(BuildHookInterface[Any]):
    """Makes api.binpb, as CMakeLists.txt does for a full build."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            sys.exit("The client has no editable install. Leave out -e, or install the whole.")
        self._folder = tempfile.mkdtemp()
        descriptors = f"{self._folder}/api.binpb"
        protos = sorted(ROOT.glob("proto/lockstep/v1/*.proto"))
        protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT / 'proto'}"]
        subprocess.run([*protoc, f"--descriptor_set_out={descriptors}", *protos], check=True)
        build_data["force_include"][descriptors] = "lockstep/api.binpb"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        shutil.rmtree(self._folder)
