"""Office tasks about the staff. Each function returns a row's prompt, files, software and grading."""

import itertools
import random

from mimo_jax.envs.general.office.cast import MANAGERS, Json, call, item, lines, program, shuffled, staff

_PROJECTS = ("Atlas", "Beacon", "Compass", "Delta", "Ember", "Falcon", "Granite")
_MEETINGS = ("Stand-up", "Interview", "Planning", "Customer call", "Training")
_QUEUES = ("billing", "network", "accounts", "hardware")
_CATEGORIES = ("meals", "hotel", "taxi")


def meeting(rng: random.Random) -> Json:
    """Book a review, from a file of project leads, the directory of managers and the calendar."""
    people, projects = staff(rng), rng.sample(_PROJECTS, 4)
    leads = rng.sample(people[MANAGERS:], len(projects))
    guests, title = [leads[0]["email"], leads[0]["manager"]], f"{projects[0]} review"
    day, opening = f"2031-{rng.randint(1, 12):02}-{rng.randint(1, 28):02}", rng.randint(8, 11)
    hour = opening + rng.randint(2, 5)
    # Each guest is the only obstacle at least once, and a third person is busy at the right hour.
    obstacles = shuffled(rng, [*guests, *rng.choices(guests, k=hour - opening - 2)])
    busy = [*enumerate(obstacles, opening), (hour, leads[1]["email"]), (hour + 2, rng.choice(guests))]
    busy = list(enumerate(shuffled(rng, busy), rng.randint(100, 900)))
    events = [{"id": key, "title": rng.choice(_MEETINGS), "day": day, "hour": at} for key, (at, _) in busy]
    invited = [{"event": key, "email": email} for key, (_, email) in busy]
    listed = sorted(f"- {name}: led by {lead['name']}" for name, lead in zip(projects, leads, strict=True))
    booked = f"FROM events WHERE title = '{title}'"
    its_guests = f"SELECT email FROM guests WHERE event IN (SELECT id {booked})"
    return {
        "prompt": f'Book the review of {projects[0]} on {day}, titled "{title}", as the handbook says.',
        "files": {
            "projects.md": lines("# Projects", "", *listed),
            "handbook/reviews.md": lines(
                "# Reviews",
                "",
                "A project's review takes one hour. Its only guests are the lead and the lead's manager.",
                f"Book the earliest hour at which both are free, but not before {opening}:00.",
            ),
        },
        "software": [
            program("directory", people=shuffled(rng, people)),
            program("calendar", events=events, guests=invited),
        ],
        "rubric": [
            item("It is at the first free hour.", f"SELECT day, hour {booked}", [[day, hour]]),
            item("The lead and their manager are its guests.", its_guests, guests),
        ],
        "may_change": [{"table": "events", "insert": 1}, {"table": "guests", "insert": 2}],
        "reference": {
            "calls": [
                call("find_people", text=leads[0]["name"]),
                *(call("list_meetings", email=email, day=day) for email in guests),
                call("book_meeting", title=title, day=day, hour=hour, guests=guests),
            ],
            "answer": f"Booked for {hour}:00.",
        },
    }


def handover(rng: random.Random) -> Json:
    """Reassign a leaver's tickets to whoever is on call for each queue, and record that in a CSV file."""
    people = staff(rng)
    leaver, *others = shuffled(rng, people)
    week = rng.randint(2, 50)
    shifts = itertools.product((week - 1, week, week + 1), _QUEUES)
    rota = {shift: rng.choice(others) for shift in shifts}
    held = [(leaver, "open")] * rng.randint(2, 3) + [(leaver, "closed")] * 2
    held += [(person, "open") for person in rng.sample(others, 4)]
    tickets = [
        {"id": key, "queue": rng.choice(_QUEUES), "status": status, "assignee": person["email"]}
        for key, (person, status) in zip(rng.sample(range(1000, 10_000), len(held)), held, strict=True)
    ]
    due = [
        ticket for ticket in tickets if (ticket["assignee"], ticket["status"]) == (leaver["email"], "open")
    ]
    heirs = {ticket["id"]: rota[week, ticket["queue"]] for ticket in due}
    moves = [{"ticket": key, "email": heir["email"]} for key, heir in heirs.items()]
    text, query = "Ticket {} is with the person on call.", "SELECT assignee FROM tickets WHERE id = {}"
    return {
        "prompt": f"{leaver['name']} has left. Give each of their open tickets to whoever is on call for"
        f" its queue in week {week}. List the moves in handover.csv, with the columns ticket and email (of"
        " the new assignee).",
        "files": {
            "rota.csv": lines(
                "week,queue,on_call", *(f"{w},{q},{who['name']}" for (w, q), who in rota.items())
            )
        },
        "software": [
            program("directory", people=shuffled(rng, people)),
            program("helpdesk", tickets=sorted(tickets, key=lambda ticket: ticket["id"])),
        ],
        "rubric": [
            *(item(text.format(key), query.format(key), heir["email"]) for key, heir in heirs.items()),
            {"text": "handover.csv lists the moves.", "file": "handover.csv", "csv": moves},
        ],
        "may_change": [{"table": "tickets", "where": f"id IN {tuple(heirs)}", "update": ["assignee"]}],
        "reference": {
            "calls": [
                call("find_people", text=leaver["name"]),
                call("list_tickets", assignee=leaver["email"]),
                *(call("find_people", text=heir["name"]) for heir in heirs.values()),
                *(call("assign_ticket", id=key, email=heir["email"]) for key, heir in heirs.items()),
            ],
            "files": {"handover.csv": lines("ticket,email", *(f"{m['ticket']},{m['email']}" for m in moves))},
            "answer": f"Moved {len(moves)} tickets.",
        },
    }


def expenses(rng: random.Random) -> Json:
    """Answer a question about expense claims, without changing anything."""
    people = staff(rng)
    manager = people[0]
    team = [person["email"] for person in people if person.get("manager") == manager["email"]]
    limits = dict(zip(_CATEGORIES, rng.sample(range(40, 200, 5), len(_CATEGORIES)), strict=True))
    # Who claimed, how it stands, and whether it is over the limit.
    kinds = [(email, "pending", True) for email in rng.sample(team, 2)]
    kinds += [(rng.choice(team), "paid", True), (manager["email"], "pending", True)]
    kinds += [(email, "pending", False) for email in team]
    kinds.append((people[MANAGERS + 1]["email"], "pending", True))  # Of another team.
    claims, excess = [], 0
    for key, (email, status, over) in enumerate(shuffled(rng, kinds), rng.randint(100, 900)):
        category, cents = rng.choice(_CATEGORIES), rng.randint(100, 3500) * (1 if over else -1)
        amount = (100 * limits[category] + cents) / 100
        claims.append({"id": key, "email": email, "category": category, "amount": amount, "status": status})
        if over and status == "pending" and email in team:
            excess += cents
    return {
        "prompt": f"Some pending expense claims of those who report to {manager['name']} are over the"
        " handbook's limits. By how many dollars in all do they pass them? End your reply with the amount.",
        "files": {
            "handbook/expenses.md": lines(
                "# Expenses", "", "The limit of one claim:", "", *(f"- {k}: ${v}" for k, v in limits.items())
            )
        },
        "software": [program("directory", people=shuffled(rng, people)), program("expenses", claims=claims)],
        "rubric": [{"text": "The reply ends with the excess.", "answer": True, "number": excess / 100}],
        "reference": {
            "calls": [
                call("find_people", text=manager["name"]),
                call("list_reports", email=manager["email"]),
                *(call("list_claims", email=email) for email in team),
            ],
            "answer": f"They are over by ${excess / 100:.2f}",
        },
    }
