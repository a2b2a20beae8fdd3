"""The licence notices of what a wheel carries, from the Debian packages that it was built with."""

import re
import shutil
import subprocess
from pathlib import Path

# These are compiled into the programs. Boost's licence asks for no notice beside machine code.
COMPILED_IN = "CLI/CLI.hpp", "Random123/philox.h", "health/v1/health.proto", "nlohmann/json.hpp"
COMMON_LICENSES = Path("/usr/share/common-licenses")


def add_notices(libraries: list[Path], folder: Path) -> None:
    """Writes PACKAGE/copyright for each, and lists in MISSING those whose notice was not found."""
    folder.mkdir(exist_ok=True)
    # auditwheel has put a hash in each name.
    names = [re.sub(r"-[0-9a-f]{8}(?=\.)", "", library.name, count=1) for library in libraries]
    names += COMPILED_IN
    owners = owners_of(names)
    missing = []
    for name in names:
        notice = Path("/usr/share/doc", owners.get(name, ""), "copyright")
        if name in owners and notice.is_file():
            copy_notice(notice, folder)
        else:
            missing.append(name)
    if missing:
        heading = "No notice was found for these. Add theirs before you pass this wheel on."
        (folder / "MISSING").write_text("\n".join([heading, *missing, ""]))


def owners_of(names: list[str]) -> dict[str, str]:
    """The package of each file whose path ends so. A system without dpkg has none."""
    if not shutil.which("dpkg-query"):
        return {}
    search = ["dpkg-query", "--search", *(f"*/{name}" for name in names)]
    listing = subprocess.run(search, stdout=subprocess.PIPE, text=True).stdout
    files = re.findall(r"^([^\s:,]+)\S*: (/.*)", listing, re.MULTILINE)
    return {name: owner for owner, path in files for name in names if path.endswith(f"/{name}")}


def copy_notice(notice: Path, folder: Path) -> None:
    """Debian's notices refer to the texts of common licences, which are copied too."""
    referred = set(re.findall(r"common-licenses/([\w.+-]*\w)", notice.read_text(errors="replace")))
    texts = [text for text in COMMON_LICENSES.iterdir() if text.name in referred]
    for file in notice, *texts:
        (folder / file.parent.name).mkdir(exist_ok=True)
        shutil.copyfile(file, folder / file.parent.name / file.name)
