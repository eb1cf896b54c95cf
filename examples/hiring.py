"""A hiring director with three agents. One budget covers all four.

    plainloop run examples/hiring.py "Prepare the interview of lin for the backend job"

The embedded model does not delegate: it starts to list its agents, and stops. Use a larger model.
"""

from plainloop import Agent, ToolError, tool

# Made-up samples.
RESUMES = {"lin": "Lin. Five years of Python and PostgreSQL. Built a payment gateway. No Go."}
JOBS = {"backend": "Backend engineer. Needs Python, SQL, Kubernetes and payments experience."}


@tool(read_only=True, untrusted=True)  # the candidate wrote it
def read_resume(candidate: str) -> str:
    """Read a candidate's résumé. Use it to learn their skills. Fails on an unknown candidate.

    Args:
        candidate: The candidate's short name, such as "lin".
    """
    if candidate.lower() not in RESUMES:
        raise ToolError(f"The candidates are: {', '.join(RESUMES)}.")
    return RESUMES[candidate.lower()]


@tool(read_only=True)
def read_job(job: str) -> str:
    """Read a job description. Use it to learn what the job needs. Fails on an unknown job.

    Args:
        job: The job's short name, such as "backend".
    """
    if job.lower() not in JOBS:
        raise ToolError(f"The jobs are: {', '.join(JOBS)}.")
    return JOBS[job.lower()]


parser = Agent(
    name="parse_resume",
    description="Lists a candidate's skills. Use it first. Fails without the candidate's name.",
    instructions="Read the candidate's résumé, and list their skills and experience.",
    tools=[read_resume],
)
matcher = Agent(
    name="match_job",
    description="Finds strengths and gaps. Use it second. Fails without the skills and the job.",
    instructions="Read the job description, and say which needs the skills meet and which not.",
    tools=[read_job],
)
interviewer = Agent(
    name="write_questions",
    description="Writes interview questions. Use it last. Fails without the strengths and gaps.",
    instructions="Write three interview questions that probe these strengths and gaps.",
)
agent = Agent(
    name="director",
    instructions="You prepare interviews. Use your agents in turn, passing on what each found.",
    tools=[parser, matcher, interviewer],
    max_steps=15,
)
