"""Serves the staged app on gevent's or eventlet's own WSGI server: `green_server KIND PORT`."""

import sys

kind, address = sys.argv[1], ("127.0.0.1", int(sys.argv[2]))
if kind == "eventlet":
    import eventlet

    eventlet.monkey_patch()
    import eventlet.wsgi

    from tests.support import staged_app

    eventlet.wsgi.server(eventlet.listen(address), staged_app.wsgi)
else:
    import gevent.monkey

    if kind == "gevent":
        gevent.monkey.patch_all()
    import gevent.pywsgi

    from tests.support import staged_app

    staged_app.sleep = gevent.sleep
    gevent.pywsgi.WSGIServer(address, staged_app.wsgi).serve_forever()
