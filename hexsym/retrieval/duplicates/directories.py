"""What the names of a file's directories say: it may be temporary, or belong to an application."""

import functools
import os
import re
import unicodedata

from hexsym.retrieval.index.paths import iterate_ancestors

_TRANSIENT_PATTERNS = {
    "trash": r"trash(e[sd])?|(?<=/)bin(?=/|$)|recycle[dr]?|recycle ?bin|deleted|to ?delete"
    r"|papierkorb|corbeille|papelera|cestino|lixeira|prullenbak|корзина|ゴミ箱|回收站",
    "cache": r"caches?|te?mp(?! (?!files))|temporary|derivatives|previews?|thumbnails",
    "download": r"download(s|ed)?|téléchargements|descargas|scaricati|загрузки|ダウンロード|下载",
    "backup": r"\w*?back[ -]?up\w*|bak|bkp|snapshots?|file history|time machine|windows\.old"
    r"|sicherung(en)?|sauvegardes?|respaldos?",
}
"""Words in the names of directories that users empty, by descending likelihood of that."""
_TRANSIENT_REGEXES = {
    purpose: re.compile(rf"(?<![^\W\d_])({pattern})(?![^\W\d_])", re.IGNORECASE)
    for purpose, pattern in _TRANSIENT_PATTERNS.items()
}

_LIBRARY_PATTERN = re.compile(
    r"\.(\w*library|\w*catalog|\w*bundle|lrdata|lrcat-data|app|framework)$"
    r"|^((i?photos?|aperture|calibre|photo booth) library|application support|appdata)$"
    r"|._files$",  # A browser's saved page
    re.IGNORECASE,
)
_PACKAGE_PATTERN = re.compile(r"\.(?!(bak|backup|old|orig|copy|new|tmp)$)[a-z][a-z-]{2,}$")
"""Any other extension of a directory may mark a package too; so may a leading dot."""
_DATABASE_PATTERN = re.compile(
    r"(?<!thumbs)\.(db3?|sqlite3?|lrcat|cosessiondb|apdb)$|^(database|catalogs?|\.immich|\.ppstorage)$",
    re.IGNORECASE,
)


def count_transient_directories(path: str) -> dict[str, int]:
    """Count the trash, cache, download and backup directories above ``path`` or its target.

    >>> count_transient_directories("/MyBackup2019/Trash/a.jpg")
    {'trash': 1, 'cache': 0, 'download': 0, 'backup': 1}
    """
    directories = [
        unicodedata.normalize("NFC", os.path.dirname(name))
        for name in {path, os.path.realpath(path)}
    ]
    words = [re.sub("(?<=[a-z])(?=[A-Z])", " ", directory) for directory in directories]
    return {
        purpose: max(len(regex.findall(text)) for text in words)
        for purpose, regex in _TRANSIENT_REGEXES.items()
    }


def describe_transience(path: str, other_path: str) -> str:
    """Name the type of directory, if any, that makes ``path`` more transient than the other."""
    other_counts = count_transient_directories(other_path)
    for purpose, count in count_transient_directories(path).items():
        if count != other_counts[purpose]:
            return f"a {purpose} directory" if count > other_counts[purpose] else ""
    return ""


def is_library_name(directory: str) -> bool:
    """Return whether ``directory`` is named like the library of a known type of application."""
    return bool(_LIBRARY_PATTERN.search(os.path.basename(directory)))


class LibraryFinder:
    """Finds the package or database that shows a directory to be an application's library.

    Above the collection's ``root``, where a database would be unrelated, only known names count.
    """

    def __init__(self, root: str) -> None:
        self._roots = {root, os.path.realpath(root)}
        self._outer_directories = {path for top in self._roots for path in iterate_ancestors(top)}
        self._find_database = functools.cache(_find_database)

    def find_library(self, directory: str) -> str:
        """Return the path of the package or database for ``directory``; empty if there is none."""
        real_directory = os.path.realpath(directory)
        for path in (*iterate_ancestors(directory), *iterate_ancestors(real_directory)):
            is_inner = path not in self._outer_directories
            if is_library_name(path) or (is_inner and _PACKAGE_PATTERN.search(path)):
                return path
            if (is_inner or path in self._roots) and (database := self._find_database(path)):
                return database
        return ""


def _find_database(directory: str) -> str:
    for name in sorted(filter(_DATABASE_PATTERN.search, os.listdir(directory))):
        path = os.path.join(directory, name)
        if database := _find_database(path) if os.path.isdir(path) else path:
            return database
    return ""
