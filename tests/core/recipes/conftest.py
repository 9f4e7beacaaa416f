from tests.support.user_files import own_user_folders  # noqa: F401
