"""As much of CVAT's and Label Studio's HTTP interfaces as FiftyOne uses, for one task or project."""

import json
from contextlib import contextmanager
from itertools import count
from threading import Thread

from flask import Flask, abort, request
from PIL import Image
from werkzeug.serving import make_server


@contextmanager
def serving(app):
    server = make_server("127.0.0.1", 0, app)
    Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.port}"
    finally:
        server.shutdown()
        server.server_close()


def cvat():
    """With a job for each image."""
    app, ids = Flask("cvat"), count(1)
    app.labels, app.frames, app.shapes, app.completed, app.deleted_frames = [], [], [], set(), []

    def task():
        return {"id": 1, "labels": {"url": f"{request.host_url}api/labels"}}

    @app.post("/api/auth/login")
    def login():
        return {"key": "token"} if request.json == {"username": "me", "password": "secret"} else abort(401)

    @app.post("/api/tasks")
    def create():
        for label in request.json["labels"]:
            attributes = [attribute | {"id": next(ids)} for attribute in label["attributes"]]
            app.labels.append(label | {"id": next(ids), "attributes": attributes})
        return task(), 201

    @app.post("/api/tasks/1/data")
    def upload():
        for file in request.files.values():
            app.frames.append(
                {"name": file.filename} | dict(zip(("width", "height"), Image.open(file).size, strict=True))
            )
        return {}, 202

    @app.put("/api/tasks/1/annotations")
    def annotate():
        app.shapes = [shape | {"id": next(ids)} for shape in request.json["shapes"]]
        return {"shapes": app.shapes, "tags": [], "tracks": []}

    @app.get("/api/tasks/1/data/meta")
    def frames():
        limits = {"size": len(app.frames), "start_frame": 0, "stop_frame": len(app.frames) - 1, "frame_filter": ""}
        return limits | {"frames": app.frames, "deleted_frames": app.deleted_frames}

    @app.get("/api/jobs/<int:job>")
    def progress(job):
        return {"state": "completed" if job in app.completed else "new", "start_frame": job, "stop_frame": job}

    @app.get("/api/jobs/<int:job>/annotations")
    def shapes(job):
        return {"shapes": [shape for shape in app.shapes if shape["frame"] == job], "tags": [], "tracks": []}

    app.add_url_rule("/api/tasks/1", "task", task)
    app.add_url_rule("/api/server/about", "about", lambda: {"version": "2.30.0"})
    app.add_url_rule("/api/labels", "labels", lambda: {"results": app.labels})
    app.add_url_rule("/api/jobs", "jobs", lambda: {"results": [{"id": job} for job in range(len(app.frames))]})
    return app


def label_studio():
    app = Flask("label studio")
    app.tasks = []

    @app.before_request
    def authorise():
        if request.headers.get("Authorization") != "Token secret":
            abort(401)

    @app.post("/api/projects/1/import")
    def upload():
        app.tasks = [{"id": number, "annotations": [], "predictions": []} for number, _ in enumerate(request.files)]
        return {"file_upload_ids": list(range(len(app.tasks)))}

    @app.post("/api/projects/1/import/predictions")
    def predict():
        for prediction in request.json:
            app.tasks[prediction["task"]]["predictions"].append(prediction)
        return {}

    @app.get("/api/tasks")
    def tasks():
        return json.dumps({"tasks": app.tasks}) if request.args["page"] == "1" else abort(404)

    app.add_url_rule("/api/version", "version", lambda: {"release": "1.20.0"})
    app.add_url_rule("/health", "health", lambda: {"status": "UP"})
    app.add_url_rule("/api/projects", "list", lambda: {"results": []})
    app.add_url_rule("/api/projects", "create", lambda: ({"id": 1}, 201), methods=["POST"])
    app.add_url_rule("/api/projects/1", "project", lambda: {"id": 1})
    app.add_url_rule("/api/projects/1/reimport", "reimport", dict, methods=["POST"])
    return app
