"""The review page's HTTP routes. Media is requested by clip id, so no request contains a file path.

The catalog is the dataset's table of segments: time ranges of its input videos (sources). A decision is the
reviewer's keep or reject, and a proposal is a model's suggestion to reverse the filter rules' verdict. A
withdrawn source was removed, lacks consent or shows a minor. Provenance is a source's metadata, such as
creator and license. A tag is a predicted class label, such as dance genre.
"""

import json
import secrets
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from flask import Blueprint, Flask, Response, abort, redirect, request, send_file
from werkzeug.exceptions import HTTPException

from curation.select.decisions import WITHDRAWAL_REASONS
from curation.select.plugin_verdicts import get_reason_descriptions
from tiktok3k.dataset.records import ClipRow, SourceRow
from tiktok3k.errors import Tiktok3kError
from tiktok3k.shards.exclusions import Exclusions
from tiktok3k.storage.hashing import compute_short_hash
from tiktok3k_app.review import media
from tiktok3k_app.review.catalog_updater import CatalogState
from tiktok3k_app.review.catalog_view import CatalogView
from tiktok3k_app.review.decision_labels import PROPOSAL_REASON
from tiktok3k_app.review.keep_blockers import get_keep_blocker
from tiktok3k_app.review.queries import SORT_KEYS, CreatorSummary, query_clip_ids, summarize_creator
from tiktok3k_app.review.session import (
    SELECTABLE_REASONS,
    BulkResult,
    ConfirmationRequiredError,
    ReviewSession,
)
from tiktok3k_app.review.thresholds import parse_thresholds, serialize_sliders

type _JsonObject = dict[str, Any]

_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; media-src 'self' blob:; img-src 'self' blob: data:",
    "X-Frame-Options": "DENY",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
_INVALID_TOKEN_MESSAGE = (
    "This tab has no valid token, probably because the server was restarted. "
    "Open the URL that `tiktok3k review` printed last."
)
_RENDERERS: dict[str, Callable[..., Path]] = {
    "thumbnail": media.render_thumbnail,
    "loop": media.render_loop_video,  # for the grid
    "full": media.render_full_video,
    "maps": media.render_annotation_video,  # skeleton, body parts, depth and normals
}


def create_app(session: ReviewSession, token: str) -> Flask:
    """Create the Flask application. Every request must carry `token`, in its URL or in a cookie."""
    app = Flask(__name__)
    app.json.sort_keys = False  # type: ignore[attr-defined]
    cookie_name = f"tiktok3k-{secrets.token_hex(4)}"  # browsers share cookies among ports

    @app.before_request
    def authenticate_request() -> Any:
        request_token = request.args.get("token") or request.cookies.get(cookie_name, "")
        if not secrets.compare_digest(request_token.encode(), token.encode()):
            abort(403, _INVALID_TOKEN_MESSAGE)
        if "token" not in request.args or request.path != "/":
            return None
        response = redirect("/")
        response.set_cookie(cookie_name, token, httponly=True, samesite="Strict")
        return response

    @app.after_request
    def add_security_headers(response: Response) -> Response:
        response.headers.update(_SECURITY_HEADERS)
        return response

    @app.errorhandler(Tiktok3kError)
    @app.errorhandler(OSError)
    @app.errorhandler(ValueError)
    def handle_error(error: Exception) -> tuple[_JsonObject, int]:
        return {"error": str(error)}, 409 if isinstance(error, ConfirmationRequiredError) else 400

    @app.errorhandler(HTTPException)
    def handle_http_error(error: HTTPException) -> Any:
        return error if request.path == "/" else ({"error": error.description}, error.code)

    @app.get("/")
    def get_page() -> Response:
        return app.send_static_file("index.html")

    app.register_blueprint(_create_catalog_routes(session))
    app.register_blueprint(_create_decision_routes(session))
    return app


def _create_catalog_routes(session: ReviewSession) -> Blueprint:
    routes = Blueprint("catalog", __name__)
    dataset, catalog_updater = session.dataset, session.catalog_updater

    def serialize_clips(state: CatalogState, clips: list[ClipRow]) -> list[_JsonObject]:
        withdrawn_ids = Exclusions.from_dataset(dataset).withdrawn_sources
        predictions = session.prediction_updater.predictions
        source_ids = {clip["source_id"] for clip in clips}
        spans = [change.span for change in state.pending_changes if change.span.source_id in source_ids]
        return [
            {
                **clip,
                "provenance": json.loads(clip["provenance"]),
                "is_saving": any(span.overlaps_clip(clip) for span in spans),
                "is_withdrawn": clip["source_id"] in withdrawn_ids,
                # A clip rebuilt from the CSV of `export --format release` is approved without a reviewer.
                "is_from_release_manifest": bool(state.view.get_source(clip)["released_crop"]),
                "keep_blocker": get_keep_blocker(clip),  # why it cannot be kept
                "error_probability": predictions.error_probabilities.get(clip["clip_id"]),
                "proposed_verdict": predictions.get_proposed_verdict(clip["clip_id"]),
                "is_accepted_proposal": clip["clip_id"] in predictions.accepted_ids,
            }
            for clip in clips
        ]

    @routes.get("/api/status")
    def get_status() -> _JsonObject:
        state, predictions = catalog_updater.read_state(), session.prediction_updater.predictions
        return {
            "revision": f"{state.revision}-{predictions.version}",
            "catalog_version": state.view.version,
            "pending_count": len(state.pending_changes),
            "error": catalog_updater.error,
            "model": {
                "version": predictions.version,
                "training_count": predictions.training_count,
                "proposal_counts": {verdict: len(ids) for verdict, ids in predictions.proposed_ids.items()},
                "accepted_count": len(predictions.accepted_ids),
                "error": session.prediction_updater.error,
            },
        }

    @routes.get("/api/overview")
    def get_overview() -> _JsonObject:
        view = catalog_updater.read_state().view
        return {
            "name": dataset.root.name,
            "kept_count": len(view.kept_ids),
            "reason_counts": view.count_reasons(),
            "tag_counts": {name: view.count_tag_values(name) for name in view.tag_names},
            "sort_keys": SORT_KEYS,
            "sliders": serialize_sliders(view.rules),  # the adjustable thresholds of the filter rules
            "reason_labels": {PROPOSAL_REASON: "accepted proposal", **get_reason_descriptions(dataset)},
            "review_reasons": SELECTABLE_REASONS,
            "withdrawal_reasons": WITHDRAWAL_REASONS,
        }

    @routes.get("/api/query")
    def query_clips() -> _JsonObject:
        """`ids_hash` identifies the set of matches. With `count_only`, the ids are omitted."""
        predictions, show = session.prediction_updater.predictions, request.args.get("show", "")
        allowed_ids: Collection[str] | None = None
        if show in ("proposed_keep", "proposed_reject"):
            allowed_ids = predictions.proposed_ids[show.removeprefix("proposed_")]
        elif show in ("newly_kept", "newly_rejected"):
            effect = catalog_updater.compute_threshold_effect(parse_thresholds(request.args))
            allowed_ids = effect.newly_kept_ids if show == "newly_kept" else effect.newly_rejected_ids
        view = catalog_updater.read_state().view
        clip_ids = query_clip_ids(dataset, view, request.args, predictions.error_probabilities, allowed_ids)
        summary = {"match_count": len(clip_ids), "ids_hash": compute_short_hash(sorted(clip_ids))}
        return summary if "count_only" in request.args else {**summary, "clip_ids": clip_ids}

    @routes.get("/api/effect")
    def get_threshold_effect() -> _JsonObject:
        effect = catalog_updater.compute_threshold_effect(parse_thresholds(request.args))
        return {
            "newly_kept_count": len(effect.newly_kept_ids),
            "newly_rejected_count": len(effect.newly_rejected_ids),
        }

    @routes.get("/api/clips")
    def get_clips() -> list[_JsonObject]:
        state = catalog_updater.read_state()
        return serialize_clips(state, state.view.resolve_clips(request.args["ids"].split(",")))

    @routes.get("/api/sources/<source_id>")
    def get_source(source_id: str) -> _JsonObject:
        state = catalog_updater.read_state()
        segments = state.view.get_source_segments(source_id)
        source: SourceRow = state.view.get_source(segments[0]) if segments else {}
        return {
            "duration_s": source.get("duration_s"),
            "transitions": source.get("transitions", []),  # the start and end of each cut or fade
            "segments": serialize_clips(state, segments),
        }

    @routes.get("/api/sources/<source_id>/creator")
    def get_creator_summary(source_id: str) -> CreatorSummary:
        view = catalog_updater.read_state().view
        segments = view.get_source_segments(source_id) or abort(404, f"Unknown source {source_id}.")
        return summarize_creator(view, segments[0], Exclusions.from_dataset(dataset).withdrawn_sources)

    @routes.get("/api/clips/<clip_id>/annotation")
    def get_annotation_status(clip_id: str) -> _JsonObject:
        clip = _require_clip(catalog_updater.read_state().view, clip_id)
        return {"is_annotated": bool(media.find_sample(dataset, clip))}

    @routes.get(f"/media/<any({', '.join(_RENDERERS)}):media_type>/<clip_id>")
    def get_media(media_type: str, clip_id: str) -> Response:
        view = catalog_updater.read_state().view
        clip = _require_clip(view, clip_id)
        return send_file(_RENDERERS[media_type](dataset, clip, view.get_source(clip)))

    return routes


def _create_decision_routes(session: ReviewSession) -> Blueprint:
    routes = Blueprint("decisions", __name__)

    @routes.post("/api/keep")
    def keep_clip() -> _JsonObject:
        body = _parse_body("clip_id")
        frame_range = body.get("frame_range")
        if not (frame_range is None or (isinstance(frame_range, list) and len(frame_range) == 2)):
            abort(400, f"frame_range must be [first_frame, last_frame], got {frame_range}")
        reinstate_source = body.get("reinstate_source") is True  # undoes the source's withdrawal
        return {"action_id": session.keep_clip(body["clip_id"], frame_range, reinstate_source)}

    @routes.post("/api/reject")
    def reject_clip() -> _JsonObject:
        body = _parse_body("clip_id", "reason")
        return {"action_id": session.reject_clip(body["clip_id"], body["reason"])}

    @routes.post("/api/proposals/accept")
    def accept_proposals() -> BulkResult:
        body = _parse_body("verdict")
        clip_ids = body.get("clip_ids")
        if not (isinstance(clip_ids, list) and all(isinstance(clip_id, str) for clip_id in clip_ids)):
            abort(400, f"clip_ids must be a list of strings, got {clip_ids}")
        return session.accept_proposals(body["verdict"], clip_ids)

    @routes.post("/api/proposals/revert")
    def revert_proposals() -> BulkResult:
        _parse_body()
        return session.revert_proposals()

    @routes.post("/api/undo")
    def undo_action() -> _JsonObject:
        session.undo_action(_parse_body("action_id")["action_id"])
        return {}

    @routes.post("/api/thresholds")
    def apply_thresholds() -> _JsonObject:
        session.catalog_updater.update_catalog(parse_thresholds(_parse_body()))
        session.prediction_updater.update_predictions()  # the page lists the clips again next
        return {}

    return routes


def _require_clip(view: CatalogView, clip_id: str) -> ClipRow:
    return (view.get_clips([clip_id]) or abort(404, f"Clip {clip_id} is not in the catalog."))[0]


def _parse_body(*string_keys: str) -> _JsonObject:
    """Return the request's JSON object, which must have a string for each of `string_keys`."""
    body = request.get_json()
    if not (isinstance(body, dict) and all(isinstance(body.get(key), str) for key in string_keys)):
        abort(400, f"The request body must be a JSON object with the string fields {list(string_keys)}.")
    return body
