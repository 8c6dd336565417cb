"""Says why a model could not be fetched from the Hugging Face hub."""

from collections.abc import Iterator
from contextlib import contextmanager

from simclr._errors import UserError, first_line, needs_extra


@contextmanager
def fetching(ckpt: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the libraries have many errors of their own
        raise UserError(_explained(error, ckpt)) from error


def _explained(error: BaseException, ckpt: str) -> str:
    with needs_extra("hub", ckpt):
        from huggingface_hub import errors

    # The libraries wrap the client's errors, and the more specific of those come first here.
    messages = {
        errors.GatedRepoError: (
            f"{ckpt} is gated. Accept its terms on its page at huggingface.co, then log in with "
            "`hf auth login` or set HF_TOKEN."
        ),
        errors.RevisionNotFoundError: (
            f"{ckpt} names a revision that the model does not have. After the @, give one of its "
            "branches, tags or commits, or leave that out."
        ),
        (errors.RepositoryNotFoundError, errors.HFValidationError): (
            f"the hub has no model called {ckpt}. Check the spelling, as in "
            "hf:facebook/dinov2-small. For a private model, set HF_TOKEN."
        ),
        errors.RemoteEntryNotFoundError: (
            f"the hub lacks a file that {ckpt} needs. Check the spelling, and that it is a model "
            "of that library."
        ),
        errors.HfHubHTTPError: (
            f"the hub did not give {ckpt} ({{cause}}). Check the name and HF_TOKEN, or try later."
        ),
        (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled): (
            f"{ckpt} has not been downloaded, and the hub is out of reach or HF_HUB_OFFLINE is "
            "set. Connect to the network, or point HF_HOME at an earlier download."
        ),
    }
    causes = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    for kinds, message in messages.items():
        for cause in causes:
            if isinstance(cause, kinds):
                return message.replace("{cause}", first_line(cause))
    return f"cannot load {ckpt}: {first_line(error)}. Fetch or copy it again, or use another."
