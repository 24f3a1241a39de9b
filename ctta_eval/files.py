"""Files that appear whole or not at all: atomic writes and verified downloads."""

import contextlib
import http.client
import os
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path


def home() -> Path:
    """Where downloads and trained source models are kept."""
    return Path(os.environ.get("CTTA_HOME", "~/.cache/ctta")).expanduser()


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """A scratch path that becomes `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".part-", dir=path.parent) as folder:
        yield Path(folder) / path.name
        (Path(folder) / path.name).replace(path)


def download(url: str, path: Path, md5: str = "", check: Callable[[Path], object] = id) -> Path:
    """Fetch `url` unless `path` exists. It must have the checksum, and pass `check`."""
    from torch.hub import download_url_to_file
    from torchvision.datasets.utils import calculate_md5

    if path.exists():
        return path
    with atomic(path) as part:
        try:
            download_url_to_file(url, str(part))
            if md5 and calculate_md5(part) != md5:
                raise ValueError("its checksum is wrong")
            check(part)
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise ValueError(f"cannot download {url}: {error}") from error
    return path


def download_archive(url: str, folder: Path, md5: str = "") -> Path:
    """Fetch and unpack a tar file as `folder`, unless that exists."""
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
