"""Turns what a user names as a model into a GGUF file on this machine.

Downloads go to Hugging Face's usual cache. Under its assets folder, ggufleet/OWNER--REPO/COMMIT/
holds the list of that commit's files and what was converted from them. With that list, a model
that is already here resolves to the same file every time, and without the network. Each
pinned revision has lists of its own, so pinning one never changes what the bare name means.
"""

import json
import os
import re
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from urllib.parse import quote

from filelock import FileLock
from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache
from huggingface_hub.utils import httpx, validate_repo_id  # type: ignore[attr-defined]

from ggufleet.convert.checkpoint import INDEX, WEIGHTS, shard_names
from ggufleet.convert.writer import (
    FORMAT_VERSION,
    PARTIAL_SUFFIX,
    QUANTS,
    SETTINGS_FILES,
    convert,
    describe,
)
from ggufleet.errors import ModelError
from ggufleet.modelfile.identify import check_is_file
from ggufleet.modelfile.split import base_name

DEFAULT_MODEL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"

_SPEC = re.compile(r"hf:([^/:@]+/[^/:@]+)(?:@([^:]+))?(?::(.+))?")
_QUANT = re.compile(
    r"(?<![A-Z\d])((?:UD-)?[IT]?Q\d(?:_[A-Z\d]{1,3})*|(?:BF|FP?)(?:16|32))(?![A-Z\d])"
)
_PREFERRED = ("Q4_K_M", "Q4_K_S", "Q5_K_M", "Q5_K_S", "Q4_0", "Q6_K", "Q8_0", "F16", "BF16", "F32")
_CONVERTED = "F16"
_DRAFTER_MARKS = ("mtp-", "dflash-", "eagle3-", "dspark-")
"""llama.cpp's names for the side files of speculative decoding. "-MTP-" marks a whole model."""


def resolve_model(spec: str) -> Path:
    """Return the GGUF file, or its first part, for a path or hf:OWNER/REPO[@REVISION][:QUANT].

    REVISION is a commit, a tag or a branch. QUANT is a quantization in either case, or a file's
    name. A repository with no GGUF file is converted from its safetensors. Raises ModelError.
    """
    try:
        if not spec.startswith("hf:"):
            path = Path(os.path.expanduser(spec))
            check_is_file(path)
            return path
        if not (match := _SPEC.fullmatch(spec)):
            raise ModelError(
                f"{spec!r} is not of the form hf:OWNER/REPO[:QUANT], with any @REVISION after REPO"
            )
        repository, revision, quant = match.groups("")
        if "@" in quant and not quant.lower().endswith(".gguf"):
            raise ModelError(f"{spec!r} has its revision last; write hf:OWNER/REPO@REVISION:QUANT")
        return _resolve_on_hub(_Source(repository, revision), quant.upper())
    # The hub's library raises ValueError for a bad name, and its Xet client RuntimeError.
    except (OSError, ValueError, RuntimeError, httpx.HTTPError, errors.XetDownloadError) as error:
        raise ModelError(f"cannot get {spec!r}: {_explain(error)}") from error


@dataclass(frozen=True)
class _Source:
    """A repository, and the revision that the user pinned, if any."""

    repository: str
    revision: str

    def __str__(self) -> str:
        return f"{self.repository}@{self.revision}" if self.revision else self.repository

    @property
    def folder(self) -> Path:
        return Path(constants.HF_ASSETS_CACHE, "ggufleet", self.repository.replace("/", "--"))

    @property
    def listing(self) -> str:
        """The name of the file, in a commit's folder, that lists the commit's files."""
        return f"files@{quote(self.revision, safe='')}.json" if self.revision else "files.json"


@dataclass(frozen=True)
class _Snapshot:
    """A repository at one commit."""

    source: _Source
    commit: str
    files: list[str]
    complete: bool = True
    """False if `files` has only those that some other program left in the cache."""

    @property
    def repository(self) -> str:
        return self.source.repository

    @property
    def folder(self) -> Path:
        """A conversion that may have lacked a file, such as the template, is kept apart."""
        return self.source.folder / (self.commit if self.complete else f"{self.commit}-offline")

    def download(self, name: str, *, cached_only: bool) -> Path:
        # hf_hub_download goes to the network for its user agent, even with local_files_only.
        cached = try_to_load_from_cache(self.repository, name, revision=self.commit)
        if isinstance(cached, str):
            return Path(cached)
        if cached_only:
            raise errors.LocalEntryNotFoundError(name)
        return Path(hf_hub_download(self.repository, name, revision=self.commit))


def _resolve_on_hub(source: _Source, quant: str) -> Path:
    validate_repo_id(source.repository)
    known = _known_snapshots(source)
    if not (found := _find_cached(known, quant)):
        try:
            snapshot = _latest_snapshot(source)
        except (errors.OfflineModeIsEnabled, httpx.HTTPError, ModelError):
            listed = {each.commit for each in known}  # Their full lists have had their say.
            others = [each for each in _cached_snapshots(source) if each.commit not in listed]
            if not (found := _find_cached(others, quant)):
                raise
        else:
            found = snapshot, _fetch(snapshot, quant, cached_only=False)
    snapshot, path = found
    return _convert_once(snapshot, path, quant) if path.is_dir() else path


def _find_cached(snapshots: list[_Snapshot], quant: str) -> tuple[_Snapshot, Path] | None:
    for snapshot in snapshots:
        with suppress(errors.LocalEntryNotFoundError, ModelError):  # The next one may do better.
            return snapshot, _fetch(snapshot, quant, cached_only=True)
    return None


def _known_snapshots(source: _Source) -> list[_Snapshot]:
    """The oldest comes first, so that fetching another quantization changes no name's meaning."""
    listings = sorted(source.folder.glob(f"*/{source.listing}"), key=os.path.getmtime)
    listings += [
        each for each in source.folder.glob("*/files*.json") if each.parent.name == source.revision
    ]
    snapshots = []
    for listing in listings:
        with suppress(json.JSONDecodeError):  # Another process is writing it, or died doing so.
            files = json.loads(listing.read_text())
            snapshots.append(_Snapshot(source, listing.parent.name, files))
    return snapshots


def _cached_snapshots(source: _Source) -> list[_Snapshot]:
    """What the hub's standard cache holds of the revision, whichever program put it there."""
    cache = Path(constants.HF_HUB_CACHE, f"models--{source.repository.replace('/', '--')}")
    ref = cache / "refs" / (source.revision or "main")
    commit = ref.read_text().strip() if ref.is_file() else source.revision
    folders = sorted(cache.glob("snapshots/*"), key=os.path.getmtime, reverse=True)
    if source.revision:
        folders = [folder for folder in folders if folder.name == commit]
    folders.sort(key=lambda folder: folder.name != commit)
    return [_Snapshot(source, each.name, _files_in(each), complete=False) for each in folders]


def _files_in(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def _latest_snapshot(source: _Source) -> _Snapshot:
    from huggingface_hub import model_info  # slow to import, and a cached model does without

    repository, info = source.repository, None
    with suppress(json.JSONDecodeError, KeyError, TypeError):  # a proxy's sign-in page, say
        info = model_info(
            repository, revision=source.revision or None, timeout=constants.HF_HUB_ETAG_TIMEOUT
        )
    if not info or not info.sha or not info.sha.isalnum():
        raise ModelError(
            f"cannot get hf:{repository}: {constants.ENDPOINT} does not answer like the hub; "
            "check HF_ENDPOINT and any proxy"
        )
    snapshot = _Snapshot(source, info.sha, [file.rfilename for file in info.siblings or []])
    snapshot.folder.mkdir(parents=True, exist_ok=True)
    (snapshot.folder / source.listing).write_text(json.dumps(snapshot.files))
    return snapshot


def _fetch(snapshot: _Snapshot, quant: str, *, cached_only: bool) -> Path:
    """Download a GGUF file, or a folder that is ready to be converted."""
    download = partial(snapshot.download, cached_only=cached_only)
    if models := _gguf_models(snapshot.files, quant):
        parts = models[_choose(snapshot.source, list(models), quant)]
        paths = [download(part) for part in parts]
        return paths[0]
    if WEIGHTS not in snapshot.files and INDEX not in snapshot.files:
        raise ModelError(
            f"{snapshot.repository} has neither a GGUF model nor {WEIGHTS}; "
            "use a repository with a GGUF file of this model"
        )
    if (converted := _converted_path(snapshot, quant)).exists():
        return converted
    source = download("config.json").parent
    for name in (*SETTINGS_FILES, INDEX):
        if name in snapshot.files:
            download(name)
    describe(source)
    for name in [WEIGHTS] if WEIGHTS in snapshot.files else shard_names(source):
        download(name)
    return source


def _gguf_models(files: list[str], quant: str) -> dict[str, list[str]]:
    """Each model's files in order, by their common name. A drafter counts if `quant` names it."""
    models = defaultdict(list)
    for file in sorted(files):
        name = PurePosixPath(file).name.lower()
        is_extra = "mmproj" in name or ("imatrix" in name and not _quant_of(name))
        if name.endswith(".gguf") and not is_extra:
            models[base_name(file)].append(file)
    own = {name: PurePosixPath(name).name for name in models}
    drafters = {name for name in models if own[name].lower().startswith(_DRAFTER_MARKS)}
    marked = {name for name in models if any(mark in own[name] for mark in _DRAFTER_MARKS)}
    if models.keys() - drafters - marked:  # Otherwise a mark within a name is part of the model's.
        drafters |= marked
    for name in drafters:
        if base_name(quant) not in (name.upper(), own[name].upper()):
            del models[name]
    # Some repositories offer a model both whole and in parts.
    return {
        name: [f"{name}.gguf"] if f"{name}.gguf" in parts else parts
        for name, parts in models.items()
    }


def _quant_of(name: str) -> str:
    """The last quantization named, as "model-bf16-Q4_0" was made from BF16. It may be empty."""
    found: list[str] = _QUANT.findall(name.upper())
    return found[-1].replace("FP", "F") if found else ""


def _choose(source: _Source, names: list[str], quant: str) -> str:
    quants = {name: _quant_of(name) for name in names}
    quant = quant or next((choice for choice in _PREFERRED if choice in quants.values()), "")
    found = names
    if quant:
        stem = base_name(quant)
        found = (
            [name for name in names if name.upper() == stem]
            or [name for name in names if quants[name] == quant.replace("FP", "F")]
            or [name for name in names if name.upper().endswith((f"-{stem}", f"/{stem}"))]
        )
    if len(found) == 1:
        return found[0]
    counts = Counter(quants.values())
    short = {name: label for name, label in quants.items() if label and counts[label] == 1}
    choices = [short.get(name, name) for name in found or names]
    problem = "several models" if found else f"no {quant!r}"
    raise ModelError(
        f"{source} has {problem}; use hf:{source}:CHOICE with one of {', '.join(choices)}"
    )


def _converted_path(snapshot: _Snapshot, quant: str) -> Path:
    if quant and quant not in QUANTS:
        raise ModelError(
            f"{snapshot.repository} has only safetensors, which convert to {', '.join(QUANTS)}; "
            f"for {quant!r}, use a repository of GGUF files"
        )
    name = f"{PurePosixPath(snapshot.repository).name}-{quant or _CONVERTED}.gguf"
    return snapshot.folder / f"converted-v{FORMAT_VERSION}" / name


def _convert_once(snapshot: _Snapshot, source: Path, quant: str) -> Path:
    target = _converted_path(snapshot, quant)
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(target.parent / "lock"):
        for leftover in target.parent.glob(f"*{PARTIAL_SUFFIX}"):  # from a process that was killed
            leftover.unlink()
        if not target.exists():
            convert(source, target, quant or _CONVERTED)
    return target


def _explain(error: BaseException) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    match error:
        case errors.HFValidationError():
            return "that is not a valid repository name; write hf:OWNER/REPO[:QUANT]"
        case errors.GatedRepoError():
            return "the repository is gated; accept its terms on its page, then set HF_TOKEN"
        case errors.RepositoryNotFoundError():
            return "there is no such repository; check the name, or set HF_TOKEN if it is private"
        case errors.RevisionNotFoundError():
            return "the repository has no such revision; give a commit, a tag or a branch"
        case errors.OfflineModeIsEnabled():
            return "it is not cached and HF_HUB_OFFLINE is set; unset that, or give a file's path"
        case errors.HfHubHTTPError(response=response) if response.status_code < 429:
            return f"{constants.ENDPOINT} answered {response.status_code}; check HF_TOKEN"
        case errors.HfHubHTTPError(response=response):
            return f"{constants.ENDPOINT} answered {response.status_code}; try again later"
        case httpx.HTTPError():
            return (
                f"it is not cached and {constants.ENDPOINT} cannot be reached ({error}); "
                "check the network, or give a file's path"
            )
        case OSError(errno=int()):
            return f"{error}; if the cache is at fault, point HF_HOME at a folder with room"
        case _:
            return " ".join(str(error).split())
