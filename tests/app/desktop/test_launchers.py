import plistlib
import shutil
import subprocess
import sys
import time

import pytest
from typer.testing import CliRunner

from tensorweld.app.cli.desktop import desktop
from tensorweld.app.desktop import freedesktop, macos, windows
from tensorweld.core import RefusalError


def needs(*tools):
    is_absent = sys.platform != "linux" or not all(map(shutil.which, tools))
    return pytest.mark.skipif(is_absent, reason=f"needs Linux with {', '.join(tools)}")


def command(name):
    return CliRunner().invoke(desktop, [name], catch_exceptions=False).output


def gio(*arguments):
    return subprocess.check_output(["gio", *arguments], text=True)


@needs("desktop-file-validate", "update-mime-database", "gio")
def test_the_launcher_opens_our_files_only_and_goes_without_a_trace(tmp_path):
    def opens(name):
        (tmp_path / name).write_text("a = 1\n")
        kind = gio("info", "-a", "standard::content-type", tmp_path / name).split()[-1]
        return "tensorweld.desktop" in gio("mime", kind)

    share = tmp_path / "share"
    entry = share / "applications/tensorweld.desktop"
    assert str(entry) in command("install")
    assert subprocess.check_output(["desktop-file-validate", entry]) == b""
    assert all(map(opens, ["a.safetensors", "A.GGUF", "a.aoa", "a.tensorweld.toml"]))
    assert not any(map(opens, ["pyproject.toml", "a.txt"]))
    command("uninstall")
    left = (path for path in share.rglob("*") if path.is_file())
    assert [path for path in left if b"tensorweld" in path.name.encode() + path.read_bytes()] == []


@needs("gio")
def test_an_awkward_install_path_still_starts(tmp_path):
    script = tmp_path / 'my "env" $HOME `x` 100% \\ é.sh'
    script.write_text(f'printf "%s\\n" "$@" > {tmp_path}/part; mv {tmp_path}/part {tmp_path}/said')
    gio("launch", freedesktop.install(["sh", str(script)]), tmp_path / "a b.gguf")
    deadline = time.monotonic() + 120
    while not (tmp_path / "said").exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert (tmp_path / "said").read_text().splitlines() == ["open", str(tmp_path / "a b.gguf")]


@needs("sh")
def test_a_folder_that_cannot_be_written_is_refused(tmp_path):
    (tmp_path / "share").touch()
    with pytest.raises(RefusalError, match="cannot add the launcher"):
        command("install")


def test_windows_never_takes_over_a_suffix():
    settings = list(windows.registry_settings("app.exe", "app.ico"))
    on_suffixes = [each for each in settings if each.key.startswith(".")]
    assert {each.key.partition("\\")[0] for each in on_suffixes} == {
        *(".safetensors", ".sft", ".gguf", ".aoa")
    }
    assert not any(each.ours for each in on_suffixes)
    assert all("Tensorweld" in each.key for each in settings if each.ours)


def test_macos_does_not_delete_the_real_application(tmp_path, monkeypatch):
    monkeypatch.setattr("pathlib.Path.home", lambda: tmp_path)
    properties = tmp_path / "Applications/Tensorweld.app/Contents/Info.plist"
    properties.parent.mkdir(parents=True)
    properties.write_bytes(plistlib.dumps({"CFBundleDocumentTypes": macos.document_types()}))
    with pytest.raises(RefusalError, match="not a launcher"):
        macos.uninstall()
    assert properties.exists()
