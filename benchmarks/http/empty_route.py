"""The most that FastAPI on uvicorn can do: a plain route that reads nothing and says nothing."""

from fastapi import FastAPI, Response


async def nothing(request):
    return Response()


app = FastAPI(openapi_url=None)
app.add_route("/", nothing, methods=["GET", "POST"])
