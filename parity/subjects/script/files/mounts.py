"""A program that mounts overlays over all files, in a mount namespace that only one command has.

    mounts.py PLAN COMMAND...    makes the namespace, and becomes the command inside it
    mounts.py PLAN               mounts anew in the namespace of the plan's `process`

The command's root is the plan's `tree`. Each overlay is mounted on the very folder that takes its
writes, so from outside the namespace the tree holds just what the command has written, and
removing the tree's content there can reach nothing else. This program never removes a file.
"""

import contextlib
import ctypes
import itertools
import json
import os
import re
import shutil
import signal
import stat
import sys
from collections.abc import Iterator
from typing import Any

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _SLAVE = 1, 32, 4096, 16384, 1 << 19
_NO_FILES = ("/dev", "/proc", "/sys")
SHARED_MEMORY = "/dev/shm"
_MOST_COPIED = 1 << 20
"""In bytes. A larger file that no overlay can cover is shown read-only."""
_libc = ctypes.CDLL(None, use_errno=True)


def mount_points() -> set[str]:
    with open("/proc/self/mountinfo", "rb") as file:
        escaped = [line.split(b" ")[4] for line in file]
    return {
        os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), each))
        for each in escaped
    }


class _Tree:
    def __init__(self, plan: dict[str, Any]) -> None:
        self._root, self._work, self._plan = plan["tree"], plan["work"], plan
        self._numbers = itertools.count()
        self._mounts = {each for each in mount_points() if not each.startswith(self._root)}
        with open("/proc/self/uid_map") as file:
            privileged = file.read().split() == ["0", "0", "4294967295"]
        # Only the machine's own root may have an overlay rename a folder, or a file with no copy.
        self._options = "redirect_dir=on,metacopy=on" if privileged else "userxattr"

    def mount_all(self) -> None:
        self._cover_entries("/")
        if not os.access(self._root + self._plan["cwd"], os.X_OK):
            raise OSError("the working folder can't be reached")
        if os.statvfs(self._root + self._plan["cwd"]).f_flag & os.ST_RDONLY:
            raise OSError("no overlay can be mounted on the working folder")
        if os.path.isdir(SHARED_MEMORY):
            self._cover_memory()
        for each in self._plan["writable"]:
            _mount(each, self._root + each, "", _BIND | _RECURSIVE)
        for each in _sockets():  # one can't be connected to through an overlay
            with contextlib.suppress(OSError):
                _mount(each, self._root + each, "", _BIND)

    def _cover_memory(self) -> None:
        """What workers share through it has to stay in memory.

        Ranks that each have a view meet in the real one, where only what was there is covered.
        Linux lets nobody remove or rename what has a mount on it.
        """
        _mount("tmpfs", memory := self._new_folder(), "tmpfs", 0)
        paths = [SHARED_MEMORY]
        if self._plan["shares_memory"]:
            paths = [f"{SHARED_MEMORY}/{name}" for name in os.listdir(SHARED_MEMORY)]
        for number, path in enumerate(paths):
            try:
                if path != SHARED_MEMORY and os.path.islink(path):
                    _pin_link(self._root + path)
                elif not os.path.isdir(path):
                    self._show_read_only(path)
                elif os.access(path, os.X_OK):
                    os.makedirs(upper := f"{memory}/{number}/upper")
                    os.mkdir(work := f"{memory}/{number}/work")
                    self._overlay(path, upper, work)
            except OSError:
                if os.path.lexists(path):  # other programs' entries come and go
                    raise

    def _cover_entries(self, folder: str) -> None:
        """An overlay leaves out the mounts below it, so a folder with any is built piece by piece.

        Of one that can't be listed, only the way to the working folder is known.
        """
        try:
            paths = [os.path.join(folder, name) for name in os.listdir(folder)]
        except OSError:
            below = [each for each in (*self._mounts, self._plan["cwd"]) if _is_in(each, folder)]
            paths = [f"{folder}/{each[len(folder) :].split('/')[1]}" for each in below]
        for path in sorted(set(paths)):
            try:
                found = os.lstat(path)
            except OSError:  # it has just gone, or is another user's mount
                continue
            if stat.S_ISLNK(found.st_mode):
                with contextlib.suppress(FileExistsError):  # the tree is an earlier run's
                    os.symlink(os.readlink(path), self._root + path)
            elif stat.S_ISDIR(found.st_mode):
                self._cover_folder(path)
            else:
                self._cover_file(path, found)

    def _cover_folder(self, path: str) -> None:
        os.makedirs(private := self._root + path, exist_ok=True)
        if path in _NO_FILES:
            _mount(path, private, "", _BIND | _RECURSIVE)
        elif any(_is_in(each, path) for each in self._mounts):
            self._cover_entries(path)
        else:
            try:
                self._overlay(path, private, self._new_folder())
            except OSError:  # FAT can't lie under one, for example
                self._show_read_only(path)

    def _cover_file(self, path: str, found: os.stat_result) -> None:
        private = self._root + path
        if stat.S_ISREG(found.st_mode) and found.st_size <= _MOST_COPIED:
            with contextlib.suppress(OSError):
                if not os.path.lexists(private):
                    shutil.copy2(path, private)
                return
        os.close(os.open(private, os.O_CREAT | os.O_RDONLY))
        self._show_read_only(path)

    def _overlay(self, path: str, upper: str, work: str) -> None:
        """The layers are named by descriptor, so that no comma or colon in a path matters."""
        with contextlib.ExitStack() as stack:
            layers = []
            for name, folder in (("lower", path), ("upper", upper), ("work", work)):
                stack.callback(os.close, descriptor := os.open(folder, os.O_PATH))
                layers.append(f"{name}dir=/proc/self/fd/{descriptor}")
            options = ",".join([*layers, self._options, "volatile"])  # nothing need reach the disk
            _mount("overlay", self._root + path, "overlay", 0, options)

    def _show_read_only(self, path: str) -> None:
        private = self._root + path
        try:
            _mount(path, private, "", _BIND)
        except OSError:
            return  # it stays empty
        # A user may not lift these. If this mount fails, so does the program: no command starts.
        kept = os.statvfs(private).f_flag & (os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)
        _mount("", private, "", _REMOUNT | _BIND | _READ_ONLY | kept)

    def _new_folder(self) -> str:
        os.makedirs(folder := f"{self._work}/{next(self._numbers)}")
        return folder


def _is_in(path: str, folder: str) -> bool:
    return path.startswith(f"{folder}/")


def _pin_link(path: str) -> None:
    """`mount` follows a link that is named by its path, and not one that is named by descriptor."""
    name = f"/proc/self/fd/{(descriptor := os.open(path, os.O_PATH | os.O_NOFOLLOW))}"
    _mount(name, name, "", _BIND)
    os.close(descriptor)


def _sockets() -> Iterator[str]:
    with contextlib.suppress(OSError), open("/proc/net/unix", errors="surrogateescape") as file:
        named = {line.rstrip("\n").split(maxsplit=7)[-1] for line in file}
        for path in (os.path.realpath(each) for each in named if each.startswith("/")):
            with contextlib.suppress(OSError):
                if stat.S_ISSOCK(os.stat(path).st_mode):
                    yield path


def _checked(result: int, what: str) -> None:
    if result:
        raise OSError(f"{what}: {os.strerror(ctypes.get_errno())}")


def _mount(source: str, target: str, kind: str, flags: int, options: str = "") -> None:
    texts = map(os.fsencode, (source, target, kind))
    _checked(_libc.mount(*texts, ctypes.c_ulong(flags), options.encode()), "mounting is refused")


def _make_namespace() -> None:
    if _libc.unshare(_NEW_MOUNTS):
        user, group = os.geteuid(), os.getegid()
        _checked(_libc.unshare(_NEW_USERS | _NEW_MOUNTS), "namespaces are refused")
        maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
        for name, text in maps.items():
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
    _mount("", "/", "", _SLAVE | _RECURSIVE)  # so that none of our mounts shows outside


def _join_namespace(process: int) -> None:
    ours, theirs = "/proc/self/ns", f"/proc/{process}/ns"
    kinds = [k for k in ("user", "mnt") if not os.path.samefile(f"{ours}/{k}", f"{theirs}/{k}")]
    if "mnt" not in kinds:
        raise OSError(f"process {process} has no namespace of its own")
    for descriptor in [os.open(f"{theirs}/{kind}", os.O_RDONLY) for kind in kinds]:
        _checked(_libc.setns(descriptor, 0), "the namespace can't be entered")


def _main(plan: dict[str, Any], command: list[str]) -> None:
    if not command:
        _join_namespace(plan["process"])
        _Tree(plan).mount_all()
        return
    _make_namespace()
    _Tree(plan).mount_all()
    os.close(os.open(plan["begun"], os.O_CREAT | os.O_WRONLY | os.O_TRUNC))
    os.chroot(plan["tree"])
    os.chdir(plan["cwd"])
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and that is inherited
        signal.signal(number, signal.SIG_DFL)
    os.execvp(command[0], command)


if __name__ == "__main__":
    try:
        _main(json.loads(sys.argv[1]), sys.argv[2:])
    except OSError as error:
        print(error, file=sys.stderr)
        sys.exit(126)  # the shell's status for a command that can't be run
