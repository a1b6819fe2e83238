"""Policies that work out the office's errands from what an agent can see, and never from the row."""

import csv
import json
import re
from decimal import Decimal


def _one(pattern, text):
    [found] = re.findall(pattern, text)
    return found


def _person(call, name):
    [person] = call("find_people", text=name)
    return person


def meeting(prompt, files, call):
    project, day, title = _one(r'review of (\w+) on (\S+), titled "(.*?)"', prompt)
    lead = _person(call, _one(rf"{project}: led by (.*)", files["projects.md"]))
    guests = [lead["email"], lead["manager"]]
    busy = {event["hour"] for email in guests for event in call("list_meetings", email=email, day=day)}
    opening = int(_one(r"not before (\d+)", files["handbook/reviews.md"]))
    call("book_meeting", title=title, day=day, hour=min(set(range(opening, 24)) - busy), guests=guests)


def handover(prompt, files, call):
    leaver, week = _one(r"^(.*) has left.* week (\d+)", prompt)
    rota = {
        row["queue"]: row for row in csv.DictReader(files["rota.csv"].splitlines()) if row["week"] == week
    }
    files["handover.csv"] = "ticket,email\n"
    for ticket in call("list_tickets", assignee=_person(call, leaver)["email"]):
        if ticket["status"] == "open":
            email = _person(call, rota[ticket["queue"]]["on_call"])["email"]
            call("assign_ticket", id=ticket["id"], email=email)
            files["handover.csv"] += f"{ticket['id']},{email}\n"


def expenses(prompt, files, call):
    limits = dict(re.findall(r"- (\w+): \$(\d+)", files["handbook/expenses.md"]))
    team = call("list_reports", email=_person(call, _one("report to (.*) are over", prompt))["email"])
    claims = [claim for person in team for claim in call("list_claims", email=person["email"])]
    over = [
        claim["amount"] - int(limits[claim["category"]]) for claim in claims if claim["status"] == "pending"
    ]
    return f"{sum(amount for amount in over if amount > 0)} dollars."


def invoice(prompt, files, call):
    wanted = (_one("from (.*), for", prompt), "open")
    [number] = [
        each["number"] for each in call("list_invoices") if (each["supplier"], each["status"]) == wanted
    ]
    text = files[f"invoices/{number}.txt"]
    order = call("get_order", id=int(_one(r"order: (\d+)", text)))
    price = min(order["price"], Decimal(_one(r" at \$(\S+)", text)))
    freight = min(int(_one(r"Freight: \$(\d+)", text)), int(_one(r"\$(\d+)", files["handbook/payments.md"])))
    call("approve_invoice", number=number, amount=float(order["received"] * price + freight))


def reorder(prompt, files, call):
    counts = {row["item"]: int(row["on_hand"]) for row in csv.DictReader(files["count.csv"].splitlines())}
    barred, costs = _one(r"nothing from (.*)\.", files["handbook/buying.md"]), []
    for item in call("list_items"):
        if counts[item["name"]] < item["minimum"]:
            offers = [offer for offer in call("list_offers", sku=item["sku"]) if offer["supplier"] != barred]
            best, quantity = (
                min(offers, key=lambda offer: offer["price"]),
                item["target"] - counts[item["name"]],
            )
            call("place_order", sku=item["sku"], supplier=best["supplier"], quantity=quantity)
            costs.append(best["price"] * quantity)
    files["summary.json"] = json.dumps({"total": float(sum(costs)), "orders": len(costs)})


def refund(prompt, files, call):
    letter = files["inbox/letter.txt"]
    [customer] = call("find_customers", text=_one("<(.*)>", letter))
    product = _one("sent back the (.*?),", letter)
    [sale] = [sale for sale in call("list_sales", customer=customer["id"]) if sale["product"] == product]
    due = sale["price"] * (
        1 - Decimal(_one(rf"{customer['tier']}: (\d+)%", files["handbook/returns.md"])) / 100
    )
    call("refund_sale", sale=sale["id"], amount=float(due))
    call("send_mail", to=customer["email"], subject="Refund", body=f"You get {due:.2f} dollars back.")
