"""Django in this process, with other URLs for each test."""

import sys
from contextlib import contextmanager
from itertools import count
from types import ModuleType

import django
from django.conf import settings
from django.test import override_settings

_numbers = count()


def set_up_django():
    if not settings.configured:
        settings.configure(
            ALLOWED_HOSTS=["*"],
            SECRET_KEY="for tests",
            SESSION_ENGINE="django.contrib.sessions.backends.signed_cookies",
            LANGUAGE_CODE="en",
            LANGUAGES=[("en", "English"), ("de", "German"), ("fr", "French")],
            LOGGING_CONFIG=None,
            MIDDLEWARE=[
                "django.middleware.locale.LocaleMiddleware",
                "django.middleware.common.CommonMiddleware",
            ],
            REST_FRAMEWORK={
                "UNAUTHENTICATED_USER": None,
                "DEFAULT_AUTHENTICATION_CLASSES": [],
                "DEFAULT_RENDERER_CLASSES": ["rest_framework.renderers.JSONRenderer"],
            },
        )
        django.setup()


@contextmanager
def django_urls(urlpatterns, **other_settings):
    name = f"urls_{next(_numbers)}"
    sys.modules[name] = module = ModuleType(name)
    module.urlpatterns = urlpatterns
    try:
        with override_settings(ROOT_URLCONF=name, **other_settings):
            yield
    finally:
        del sys.modules[name]
