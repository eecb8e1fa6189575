"""From a file's name to its bytes or text: downloads, gzip, encodings and size limits."""

import codecs
import gzip
import re
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path

from textenv._compat import moved_file
from textenv.errors import InputError, require

MAX_FILE_BYTES = 512 * 2**20
MAX_LINES = 20_000_000
MAX_ROW_CHARACTERS = 1_000_000

# UTF-32 comes first because its little-endian mark begins with UTF-16's.
MARKED_ENCODINGS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8-sig": (codecs.BOM_UTF8,),
}
# Undefined bytes, a UTF-8 character, or a whole word of high bytes as in Cyrillic and East Asian encodings.
NOT_WINDOWS_1252 = re.compile(
    rb"[\x81\x8d\x8f\x90\x9d]|[\xc2-\xc5][\x80-\xbf]|[\xe0-\xf4][\x80-\xbf]{2}|[\x80-\xff]{5}"
)


class MissingFileError(InputError, FileNotFoundError):
    """A file that does not exist."""


def locate(name: str) -> Path:
    path = _download(name) if name.startswith("hf://") else Path(moved_file(name))
    try:
        path = path.expanduser()
        path.stat()
    except PermissionError as error:
        raise InputError(f"{name} cannot be read: {error.strerror}.") from error
    except (OSError, RuntimeError, ValueError) as error:
        raise MissingFileError(f"{name}: no such file. To give prompts directly, use a list.") from error
    require(not path.is_dir(), f"{name} is a folder. Name one file in it.")
    return path


def extension(name: str) -> str:
    return Path(name.lower().removesuffix(".gz")).suffix


def _download(address: str) -> Path:
    match = re.fullmatch(r"hf://datasets/([^/@]+/[^/@]+)(?:@([^/]+))?/(.+)", address)
    if not match:
        raise InputError(f"{address}: expected an address of the form hf://datasets/OWNER/NAME/FILE.")
    import huggingface_hub

    repository, revision, file = match.groups()
    try:
        return Path(huggingface_hub.hf_hub_download(repository, file, repo_type="dataset", revision=revision))
    except Exception as error:  # The hub's errors and its HTTP client's have no narrower common base.
        raise InputError(f"{address}: the download failed: {error}") from error


def read_bytes(path: Path, name: str) -> bytes:
    data = bytearray()
    try:
        with path.open("rb") as file:
            # Browsers unpack downloads without renaming them, so the content decides.
            stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
            while chunk := stream.read(2**20):
                data += chunk
                check_file_size(len(data), name)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{name}: the gzip data is broken or cut short ({error}).") from error
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror}.") from error
    return bytes(data)


def read_text(path: Path, name: str) -> str:
    """The file's text, with every kind of line ending as a line feed."""
    text = _decode(read_bytes(path, name), name).replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{name}, line {line}: a NUL byte, so this is not text. Save the file as UTF-8.")
    require(text.count("\n") <= MAX_LINES, f"{name} is over the limit of {MAX_LINES:,} lines.")
    # Joining files leaves their byte-order marks at the starts of lines.
    return text.replace("\n\ufeff", "\n")


def _decode(data: bytes, name: str) -> str:
    encoding = next((known for known, marks in MARKED_ENCODINGS.items() if data.startswith(marks)), "utf-8")
    if encoding == "utf-8" and data[:2].count(0) == 1:
        encoding = "utf-16-le" if data[0] else "utf-16-be"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        problem = f"{name}, line {line}: not valid {encoding.removesuffix('-sig').upper()}"
        if encoding != "utf-8" or b"\0" in data or NOT_WINDOWS_1252.search(data):
            raise InputError(f"{problem}. Save the file as UTF-8 text.") from error
    warnings.warn(f"{problem}, so the file is read as Windows-1252.", stacklevel=2)
    return data.decode("cp1252")


def lines(text: str, name: str) -> Iterator[str]:
    """Unlike `str.splitlines`, lazy, and leaves form feeds and Unicode separators inside their line."""
    for number, match in enumerate(re.finditer(r"[^\n]*\n|[^\n]+", text), 1):
        if len(line := match[0]) > MAX_ROW_CHARACTERS:
            check_row_size(len(line) - line.endswith("\n"), f"{name}, line {number}")
        yield line


def check_file_size(size: int, name: str) -> None:
    require(size <= MAX_FILE_BYTES, f"{name} is over the limit of {MAX_FILE_BYTES >> 20} MiB, decompressed.")


def check_row_size(size: int, origin: str) -> None:
    if size > MAX_ROW_CHARACTERS:
        raise InputError(f"{origin}: the row is over the limit of {MAX_ROW_CHARACTERS:,} characters.")
