"""A weekly report from the git repository in the working directory.

    plainloop run examples/weekly_report.py "Write my report for the last 7 days"

The journal keeps every commit, and the model sees a digest, so 5,000 commits fit a small window.

The embedded model calls git_log, and then only says that it has. Use a larger model for a report.
"""

import subprocess
from collections import Counter

from plainloop import Agent, ToolError, tool


def digest(commits: list[dict]) -> dict:
    """Of a fixed size, however many commits there are."""
    authors = Counter(commit["author"][:40] for commit in commits)
    spread = commits[:: len(commits) // 20 + 1]
    return {
        "commits": len(commits),
        "top_authors": dict(authors.most_common(5)),
        "sample_of_subjects": [commit["subject"][:80] for commit in spread],
    }


@tool(read_only=True, untrusted=True, digest=digest)  # anyone can write a commit message
def git_log(days: int = 7) -> list[dict]:
    """Get the recent commits. Use it before writing a report. Fails outside a git repository.

    Args:
        days: How far back to look, in days.
    """
    command = ["git", "log", f"--since={days} days ago", "--no-merges", "--format=%an%x00%s"]
    log = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")
    if log.returncode:
        raise ToolError(log.stderr)
    rows = (line.partition("\0") for line in log.stdout.split("\n") if line)
    return [{"author": author, "subject": subject} for author, _, subject in rows]


agent = Agent(
    name="reporter",
    instructions="You write short weekly reports from git_log: how much was done, and its themes.",
    tools=[git_log],
    max_steps=4,
)
