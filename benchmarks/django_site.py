"""A Django site with one view, which takes 40 ms. GUARD is as for `apps`."""

import os
import time

from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.http import HttpResponse
from django.urls import path

from guardrail import WSGIGuardrail

settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"], SECRET_KEY="benchmark")
urlpatterns = [
    path("empty", lambda request: HttpResponse()),
    path("sleep", lambda request: time.sleep(0.04) or HttpResponse()),
]
application = get_wsgi_application()
if os.environ["GUARD"] == "defaults":
    application = WSGIGuardrail(application)
elif os.environ["GUARD"] == "fixed cap":
    application = WSGIGuardrail(application, max_concurrency=20, adaptive=False)
