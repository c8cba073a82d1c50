"""Which folder each of a script's fits gets, also when the script takes another course than before."""

import sys
from collections.abc import Mapping
from functools import partial
from typing import Any

import keras

from hvdtrain.cluster.stop_request import ENDING_SIGNALS, stop_reason
from hvdtrain.errors import ChangedError, InputError, Stopped
from hvdtrain.fitting import script_record
from hvdtrain.fitting.arguments import FitArguments
from hvdtrain.fitting.call import FitCall, Script
from hvdtrain.fitting.call_sites import is_of_another_call
from hvdtrain.runs.folder import RunFolder


def _final_weights(fit: RunFolder) -> str | None:
    result = fit.last_result()
    return result.weights_sha256 if result and result.status == "finished" else None


def _pass_over_fits_left_out(call: FitCall, script: Script) -> None:
    sequence, first = call.sequence, call.sequence.number

    def weights_if_left_out() -> str | None:
        number, fit = sequence.number, call.folder.fit(sequence.number)
        if not is_of_another_call(fit, call.site, script.path):
            return None
        if digest := _final_weights(fit):
            print(f"Fit {number} has finished, and the script has left it out this time.", file=sys.stderr)
        elif number > first:
            raise InputError(
                f"{fit.path} holds an unfinished fit of another call than {call.site[0].text}. Make the "
                "calls in their earlier order, or use a new run_dir."
            )
        return digest

    while digest := call.cluster.from_chief(weights_if_left_out):
        sequence.pass_over(digest)


def _may_pass_over(fit: RunFolder, script: Script) -> bool:
    """Takes a saved fit that differs from this call. Returns whether the unchanged script has led to that.

    So it does in a search that goes on with other trials. A stopped fit is given up only if it was one of
    a loop, since a script whose data differs in each run would otherwise never get on.
    """
    if [attempt.get(script_record.DIGEST) for attempt in fit.attempts()[-1:]] != [script.digest]:
        return False
    if (result := fit.last_result()) and (result.status == "finished" or result.failure == "error"):
        return True
    earlier = fit.first_fit.fits()[: fit.fit_number - 1]
    return any(other.saved_call_site() == fit.saved_call_site() for other in earlier)


def fit_in_script(
    model: keras.Model, arguments: FitArguments, own_settings: Mapping[str, Any], script: Script
) -> RunFolder:
    """Returns the folder in which the fit has finished."""
    call = FitCall(model, arguments, own_settings, script)
    cluster, sequence = call.cluster, call.sequence
    _pass_over_fits_left_out(call, script)
    while True:
        fit = call.folder.fit(sequence.number)
        try:
            call.run()
            break
        except ChangedError:
            if not cluster.from_chief(partial(_may_pass_over, fit, script)):
                raise
        if cluster.rank == 0:
            print(f"{fit.path} holds another fit than this call's, and stays as it is.", file=sys.stderr)
        sequence.pass_over(cluster.from_chief(partial(_final_weights, fit)))
    if cluster.max(stop_reason() in ENDING_SIGNALS):  # It came after the last step.
        raise Stopped
    return fit
