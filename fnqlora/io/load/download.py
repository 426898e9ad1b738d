"""Filling the hub's cache with one commit of a repository.

Files are asked for by name, because a mirror may serve them and no listing. The names that the hub confirms are
recorded in the cache, so that without the hub a file that is missing can be told from one that never existed.
"""

import contextlib
import dataclasses
import difflib
import errno
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors as hub_errors
from huggingface_hub import utils as hub_utils

from fnqlora.errors import UserError, first_line, warn
from fnqlora.io import files
from fnqlora.io.load.presets import PRESETS

_CONFIGS = ("config.json", "adapter_config.json", "tokenizer_config.json")  # A repository of any use has one.
_MORE_TEMPLATES = "additional_chat_templates"
_THREADS = 8
_LOCAL_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EEXIST)
_LOCAL_COPY = "Or pass `name='FOLDER'` with a local copy."


@dataclasses.dataclass(frozen=True)
class Snapshot:
    repo: str
    path: Path  # in the cache. Its name is the commit.
    failure: Exception | None = None  # why the hub could not be asked

    @property
    def record(self) -> Path:
        return self.path.parents[1] / f"fnqlora-{self.path.name}.json"

    @property
    def is_unconfirmed(self) -> bool:
        """Whether another program filled it, and the hub cannot say what else the commit has."""
        return self.failure is not None and not self.record.exists()

    def fetch(self, names: Iterable[str]) -> None:
        """Download those that the cache lacks."""
        missing = sorted(name for name in names if not (self.path / name).exists())
        if missing and self.failure:
            raise self._lacking(missing[0], self.failure)
        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(self._fetch_one, missing))

    def require_one_of(self, *names: str) -> None:
        if self.failure and self.is_unconfirmed and not any((self.path / name).exists() for name in names):
            raise self._lacking(" or ".join(names), self.failure)

    def require_if_it_exists(self, name: str) -> None:
        """For a file that changes the result, and that only some models have. Where nothing can tell, it warns."""
        known = huggingface_hub.try_to_load_from_cache(self.repo, name, revision=self.path.name)
        if not self.is_unconfirmed or known is not None:
            return
        if (listed := self._listed()) is None:
            warn(
                f"The cache lacks {name} of {self.repo}, and the hub cannot be asked whether there is one. "
                "The model is used without it. To be sure of it, run once with the hub in reach."
            )
        elif name in listed:
            self.fetch([name])

    def _listed(self) -> list[str] | None:
        """The commit's files, which `hf download` records in newer versions of huggingface_hub."""
        with contextlib.suppress(Exception):
            return [file.path for file in huggingface_hub.get_cached_repo_tree(self.repo, revision=self.path.name)]
        return None

    def _fetch_one(self, name: str) -> None:
        try:
            huggingface_hub.hf_hub_download(self.repo, name, revision=self.path.name)
        except Exception as error:  # The HTTP client's errors share no base class with the hub's.
            if _is_absence(error):
                cure = "Pass a complete model in safetensors format, which transformers' save_pretrained writes."
                raise UserError(f"{self.repo} has no {name} on the hub. {cure}") from error
            raise self._lacking(name, error) from error

    def _lacking(self, name: str, error: Exception) -> UserError:
        return _failed(f"The cache lacks {name} of {self.repo}, which", self.repo, self.path.name, error)


def cached(repo: str, revision: str | None) -> Path | None:
    """The snapshot's folder, if the cache has one, however incomplete."""
    found = (huggingface_hub.try_to_load_from_cache(repo, name, revision=revision) for name in _CONFIGS)
    return next((Path(file).parent for file in found if isinstance(file, str)), None)


def snapshot(repo: str, revision: str | None, names: Sequence[str]) -> Snapshot:
    """With those of `names`, all small files, that the repository has. A commit that is complete needs no hub."""
    try:
        hub_utils.validate_repo_id(repo)
    except hub_errors.HFValidationError as error:
        raise UserError(f"{repo!r} is neither a folder nor a valid hub id (owner/name).") from error
    with hub_utils.disable_progress_bars():
        found = _resolve(repo, revision)
        if found.is_unconfirmed:
            return found
        if found.failure or (found.path.name == revision and found.record.exists()):
            found.fetch(files.read_json(found.record)["files"])
        else:
            found.fetch(_confirm(found, names))
    return found


def is_known_to_lack(repo: str, commit: str, name: str) -> bool:
    try:
        return not _exists(repo, commit, name, retry=False)
    except Exception:  # The download will say why the hub cannot be asked.
        return False


def _resolve(repo: str, revision: str | None) -> Snapshot:
    """The commit that the hub gives for a revision. If it cannot be asked, the one that it gave last."""
    path = cached(repo, revision)
    if path and path.name == revision and Snapshot(repo, path).record.exists():
        return Snapshot(repo, path)
    try:
        for name in _CONFIGS:
            if _exists(repo, revision, name, retry=False):
                return Snapshot(repo, Path(huggingface_hub.hf_hub_download(repo, name, revision=revision)).parent)
    except Exception as error:
        if path and not _is_local_fault(error) and not isinstance(error, hub_errors.RevisionNotFoundError):
            return Snapshot(repo, path, error)
        raise _failed(repo, repo, revision, error) from error
    at = f" at `revision={revision!r}`" if revision else ""
    absence = UserError(f"The hub has no config.json for {repo}{at}. {_check_name(repo)}{_LOCAL_COPY}")
    if path is None:
        raise absence
    return Snapshot(repo, path, absence)  # as from a mirror that lacks the model


def _confirm(found: Snapshot, names: Sequence[str]) -> list[str]:
    """Ask which of the files the commit has, and record them before any is downloaded."""
    repo, commit = found.repo, found.path.name

    def has(name: str) -> bool:
        try:
            return (found.path / name).exists() or _exists(repo, commit, name, retry=True)
        except Exception as error:
            raise _failed(f"{name} of {repo}", repo, commit, error) from error

    with ThreadPoolExecutor(_THREADS) as pool:
        templates = pool.submit(_more_templates, repo, commit)
        confirmed = [name for name, exists in zip(names, pool.map(has, names), strict=True) if exists]
    confirmed += templates.result()
    if os.access(found.record.parent, os.W_OK):  # A shared cache may be read-only.
        files.write_json(found.record, {"files": confirmed})
    return confirmed


def _exists(repo: str, revision: str | None, name: str, retry: bool) -> bool:
    url = huggingface_hub.hf_hub_url(repo, name, revision=revision)
    try:
        huggingface_hub.get_hf_file_metadata(url, retry_on_errors=retry)
    except hub_errors.HfHubHTTPError as error:
        if _is_absence(error):
            return False
        raise
    return True


def _more_templates(repo: str, commit: str) -> list[str]:
    """Only a listing can name these. Where there is none, transformers goes without them too."""
    with contextlib.suppress(Exception):
        entries = huggingface_hub.list_repo_tree(repo, _MORE_TEMPLATES, revision=commit)
        return [entry.path for entry in entries if entry.path.endswith(".jinja")]
    return []


def _causes(error: BaseException) -> list[BaseException]:
    return [error, *_causes(error.__cause__)] if error.__cause__ else [error]


def _status(error: BaseException) -> int | None:
    responses = (getattr(cause, "response", None) for cause in _causes(error))
    return next((response.status_code for response in responses if response is not None), None)


def _is_absence(error: BaseException) -> bool:
    """Of a file. A mirror may send a bare 404, without the hub's code for what it is that was not found."""
    of_more_than_a_file = hub_errors.RepositoryNotFoundError, hub_errors.RevisionNotFoundError
    return _status(error) == 404 and not isinstance(error, of_more_than_a_file)


def _is_local_fault(error: BaseException) -> bool:
    return any(getattr(c, "errno", None) in _LOCAL_FAULTS or "No space left" in str(c) for c in _causes(error))


def _failed(subject: str, repo: str, revision: str | None, error: BaseException) -> UserError:
    if isinstance(error, UserError):
        return UserError(f"{subject} cannot be downloaded. {error}")
    if huggingface_hub.constants.HF_HUB_OFFLINE:
        return UserError(f"{subject} cannot be downloaded while HF_HUB_OFFLINE is set. Unset that. {_LOCAL_COPY}")
    reason = first_line(_causes(error)[-1])
    return UserError(f"{subject} cannot be downloaded ({reason}). {_cure(repo, revision, error)}")


def _cure(repo: str, revision: str | None, error: BaseException) -> str:
    if _is_local_fault(error):
        return f"Free some space in {huggingface_hub.constants.HF_HUB_CACHE}, or set HF_HOME to a folder you can write."
    if isinstance(error, hub_errors.RevisionNotFoundError):
        return f"It has no `revision={revision!r}`. Pass one of its branches, tags or commits."
    if isinstance(error, hub_errors.GatedRepoError):
        page = f"{huggingface_hub.constants.ENDPOINT}/{repo}"
        return f"It is gated: accept its terms at {page}, and log in with `hf auth login`. {_LOCAL_COPY}"
    if isinstance(error, hub_errors.RepositoryNotFoundError):
        return f"{_check_name(repo)}If it is private, log in with `hf auth login`. {_LOCAL_COPY}"
    if _status(error) in (401, 403):
        return f"The server refused access. Check your token with `hf auth whoami`, and any mirror. {_LOCAL_COPY}"
    if _status(error):
        return f"The server failed to answer, so try again later. {_LOCAL_COPY}"
    return f"Check the network and any proxy, and try again. {_LOCAL_COPY}"


def _check_name(repo: str) -> str:
    presets = [preset.hub_id for preset in PRESETS.values()]
    if repo in presets:
        return "If HF_ENDPOINT names a mirror, try without it. "
    if "gguf" in repo.lower():
        return "GGUF files are made for llama.cpp: pass the original model, in safetensors format. "
    near = difflib.get_close_matches(repo, presets, 1, 0.9)
    return f"Did you mean {near[0]}? " if near else "Check its name. "
