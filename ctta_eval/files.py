"""Files that appear whole or not at all: atomic writes, locks and verified downloads."""

import contextlib
import hashlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
lazy import tarfile

lazy import filelock
lazy from huggingface_hub.file_download import http_get


def home() -> Path:
    """Where downloads and trained source models are kept."""
    return Path(os.environ.get("CTTA_HOME", "~/.cache/ctta")).expanduser()


def note(text: str) -> None:
    print(text, file=sys.stderr)


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """A scratch path that becomes `path` if the block succeeds."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".part-", dir=path.parent) as folder:
            yield Path(folder) / path.name
            (Path(folder) / path.name).replace(path)
    except (OSError, RuntimeError) as error:  # torch.save reports a full disk as the second
        raise OSError(f"cannot write {path}; is the disk full or read-only? ({error})") from error


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """One process at a time makes `path`. The others wait, and then find it made."""
    lock = filelock.FileLock(path.parent / ".locks" / path.name)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        note(f"waiting for another command, which is making {path}")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def download(url: str, path: Path, md5: str = "", check: Callable[[Path], object] = id) -> Path:
    """Fetch `url` unless `path` exists. It must have the checksum, and pass `check`."""
    with locked(path):
        if path.exists():
            return path
        with (part := path.with_name(f"{path.name}.part")).open("ab") as file:
            # A server refuses an empty range, so a part that is already whole loses its last byte.
            size = file.seek(file.truncate(max(file.tell() - 1, 0)))
            try:
                http_get(url, file, resume_size=size, displayed_filename=path.name)
            except Exception as error:  # its HTTP library's errors have no built-in base class
                raise OSError(f"cannot download {url}: {error}; a rerun continues") from error
        try:
            with part.open("rb") as whole:
                if md5 and hashlib.file_digest(whole, "md5").hexdigest() != md5:
                    raise ValueError("its checksum is wrong")
            check(part)
        except ValueError as error:
            part.unlink()
            raise ValueError(f"cannot download {url}: {error}") from error
        return part.replace(path)


def download_archive(url: str, folder: Path, md5: str = "") -> Path:
    """Fetch and unpack a tar file as `folder`, unless that exists."""
    with locked(folder):
        if folder.exists():
            return folder
        archive = download(url, folder.with_name(url.rpartition("/")[2]), md5)
        try:
            with atomic(folder) as part, tarfile.open(archive) as tar:
                tar.extractall(part, filter="data")
        except (tarfile.TarError, EOFError) as error:
            archive.unlink()
            raise ValueError(f"cannot unpack {url}: {error}") from error
        archive.unlink()
        return folder
