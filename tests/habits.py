"""What programs do with their users' files.

Each habit is lines of Python that work on `make_project`'s files.
"""

import os
import sqlite3
from contextlib import closing
from pathlib import Path

IMPORTS = "import glob, logging, mmap, os, pathlib, shutil, sqlite3, subprocess, sys, tempfile, zipfile\n"
# Each can be repeated, and can follow any other.
HABITS = {
    "overwrites": "open('out/last.pt', 'w').write('new')",
    "truncates": "open('out/last.pt', 'a').close(); os.truncate('out/last.pt', 0)",
    "appends": "print('step', file=open('train.log', 'a'), flush=True)",
    "logs": "logging.basicConfig(filename='train.log'); logging.error('step')",
    "patches in place": "with open('table.bin', 'r+b') as f: mmap.mmap(f.fileno(), 0)[:2] = b'XX'",
    "replaces": "open('out/last.tmp', 'w').write('new'); os.replace('out/last.tmp', 'out/last.pt')",
    "keeps a backup": (
        "open('config.json', 'a').close(); os.replace('config.json', 'config.bak')\n"
        "open('config.bak', 'a').write('old'); open('config.json', 'w').write('{}')"
    ),
    "rotates": (
        "numbers = sorted(int(name.split('-')[1]) for name in glob.glob('out/step-*'))\n"
        "os.mkdir(new := f'out/step-{max(numbers, default=0) + 1}')\n"
        "open(new + '/weights', 'w').write('new')\n"
        "for old in numbers[:-1]: shutil.rmtree(f'out/step-{old}')"
    ),
    "clears its folder": "shutil.rmtree('out'); os.mkdir('out')",
    "moves its folder": "shutil.rmtree('old', True); shutil.move('out', 'old'); os.mkdir('out')",
    "deletes": "pathlib.Path('caf\\xe9 & co.txt').unlink(missing_ok=True)",
    "makes folders": "os.makedirs('runs/1/images', exist_ok=True); open('runs/1/images/a.png', 'w').close()",
    "copies over": "shutil.copy('table.bin', 'out/last.pt')",
    "zips": "zipfile.ZipFile('out/last.pt', 'w').close()",
    "relinks": "os.symlink('out', 'latest.tmp'); os.replace('latest.tmp', 'latest')",
    "writes through a link": "open('linked.log', 'a').write('step')",
    "writes a file with two names": "open('twin-a', 'w').write('new')",
    "changes a mode": "os.chmod('table.bin', 0o600)",
    "writes outside": "open('../elsewhere/notes.txt', 'w').write('new')",
    "works elsewhere": "os.chdir('out'); open('last.pt', 'w').write('new'); os.chdir('..')",
    "uses a database": "with sqlite3.connect('runs.db') as db: db.execute('insert into runs values (2)')",
    "leaves a temporary file": "tempfile.mkstemp(dir='out')",
    "has a child write": "subprocess.run([sys.executable, '-c', 'open(\"out/last.pt\", \"w\")'])",
    "calls the shell": "os.system('echo step >> train.log; cp table.bin out/last.pt')",
}


def make_project(parent):
    """Make the folder `project`, with the files of earlier work, and return it."""
    project = Path(parent, "project")
    names = ("out/last.pt", "out/step-1/weights", "out/step-2/weights", "train.log", "table.bin", "twin-a")
    for name in (*names, "config.json", "café & co.txt", "../elsewhere/notes.txt"):
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text(f"the user's {name}\n", encoding="utf-8")
    os.link(project / "twin-a", project / "twin-b")
    (project / "latest").symlink_to("out/step-2")
    (project / "linked.log").symlink_to("train.log")
    with closing(sqlite3.connect(project / "runs.db")) as database:
        database.executescript("create table runs (id); insert into runs values (1)")
    return project
