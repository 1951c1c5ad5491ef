class Native: ...


def is_available():
    return False
