"""Office tasks about goods and money. Sums are computed in cents, so that none needs rounding."""

import json
import random

from mimo_jax.envs.general.office.cast import Json, call, item, lines, persons, program, shuffled

_SUPPLIERS = ("Northfield Supply", "Harbour Goods", "Quarry Trading", "Meadow Wholesale", "Summit Office")
_GOODS = ("desk lamp", "keyboard", "stapler", "monitor arm", "headset", "whiteboard", "webcam", "shredder")
_TIERS = ("basic", "silver", "gold")


def invoice(rng: random.Random) -> Json:
    """Approve an invoice for the right amount, by matching it with its order and the delivery."""
    suppliers = rng.sample(_SUPPLIERS, 3)
    senders, freight_limit = [suppliers[0], *suppliers], rng.randrange(20, 60, 5)
    keys, serials = rng.sample(range(1000, 10_000), len(senders)), rng.sample(range(100, 1000), len(senders))
    files, orders, invoices, dues = {}, [], [], []
    for place, (supplier, key, serial) in enumerate(zip(senders, keys, serials, strict=True)):
        number, quantity, cents = f"INV-{serial}", rng.randint(10, 60), rng.randint(300, 9000)
        received, billed = quantity - rng.randint(1, 8), cents + rng.choice((-25, 0, 50, 125))
        freight = rng.randint(10, 80)
        dues.append((received * min(cents, billed) + 100 * min(freight, freight_limit)) / 100)
        order = {"id": key, "sku": f"SKU-{rng.randint(100, 999)}", "supplier": supplier, "price": cents / 100}
        orders.append(order | {"quantity": quantity, "received": received})
        state = {"status": "paid", "approved": dues[-1]} if place == 1 else {"status": "open"}
        invoices.append({"number": number, "supplier": supplier, **state})
        files[f"invoices/{number}.txt"] = lines(
            f"{supplier}: invoice {number}",
            f"Your order: {key}",
            f"{quantity} x {order['sku']} at ${billed / 100:.2f}",
            f"Freight: ${freight}",
            f"Total: ${(quantity * billed + 100 * freight) / 100:.2f}",
        )
    files["handbook/payments.md"] = lines(
        "# Paying invoices",
        "",
        "Pay only for the units received, at the order's price or the invoice's, whichever is lower.",
        f"Add the freight that is billed, up to ${freight_limit}.",
    )
    number, due = f"INV-{serials[0]}", dues[0]
    where = f"number = '{number}'"
    query = f"SELECT status, approved FROM invoices WHERE {where}"
    return {
        "prompt": f"Approve the open invoice from {suppliers[0]}, for the amount that the handbook allows.",
        "files": dict(sorted(files.items())),
        "software": [
            program("purchasing", orders=shuffled(rng, orders)),
            program("payables", invoices=shuffled(rng, invoices)),
        ],
        "rubric": [item("The invoice is approved for what is due.", query, [["approved", due]])],
        "may_change": [{"table": "invoices", "where": where, "update": ["status", "approved"]}],
        "reference": {
            "calls": [
                call("list_invoices"),
                call("get_order", id=keys[0]),
                call("approve_invoice", number=number, amount=due),
            ],
            "answer": f"Approved {number} for ${due:.2f}.",
        },
    }


def reorder(rng: random.Random) -> Json:
    """Reorder the items that a stock count shows to be short, from the cheapest allowed supplier."""
    barred, *allowed = rng.sample(_SUPPLIERS, 3)
    skus, short = [f"SKU-{number}" for number in rng.sample(range(100, 1000), 5)], rng.randint(1, 2)
    items, offers, counts, due, rubric, total = [], [], [], [], [], 0
    for place, (sku, name) in enumerate(zip(skus, rng.sample(_GOODS, len(skus)), strict=True)):
        minimum, target = rng.randint(10, 30), rng.randint(50, 90)
        count = rng.randrange(minimum) if place < short else rng.randint(minimum, 45)
        prices = sorted(rng.sample(range(200, 5000), 3))
        sellers = [barred, *shuffled(rng, allowed)]  # The cheapest is the barred one.
        offers += [
            {"sku": sku, "supplier": s, "price": p / 100} for s, p in zip(sellers, prices, strict=True)
        ]
        items.append({"sku": sku, "name": name, "minimum": minimum, "target": target})
        counts.append(f"{name},{count}")
        if place < short:
            due.append({"sku": sku, "supplier": sellers[1], "quantity": target - count})
            text = f"{sku} is ordered from the right supplier, up to its target."
            query = f"SELECT supplier, quantity FROM orders WHERE sku = '{sku}'"
            rubric.append(item(text, query, [[sellers[1], target - count]]))
            total += prices[1] * (target - count)
    summary = {"orders": len(due), "total": total / 100}
    rubric.append({"text": "summary.json sums up the orders.", "file": "summary.json", "json": summary})
    return {
        "prompt": "Reorder what the latest count shows to be short, as the handbook says. Then write"
        ' summary.json: an object with the number of "orders" that you placed, and their "total" in dollars.',
        "files": {
            "count.csv": lines("item,on_hand", *sorted(counts)),
            "handbook/buying.md": lines(
                "# Buying",
                "",
                "An item is short when it is below its minimum. Bring it up to its target, in one order.",
                f"Take the cheapest offer, but buy nothing from {barred}.",
            ),
        },
        "software": [
            program("stock", items=shuffled(rng, items)),
            program("purchasing", offers=shuffled(rng, offers)),
        ],
        "rubric": rubric,
        "may_change": [{"table": "orders", "where": f"sku = '{order['sku']}'", "insert": 1} for order in due],
        "reference": {
            "calls": [
                call("list_items"),
                *(call("list_offers", sku=order["sku"]) for order in due),
                *(call("place_order", **order) for order in due),
            ],
            "files": {"summary.json": json.dumps(summary)},
            "answer": "The orders are placed.",
        },
    }


def refund(rng: random.Random) -> Json:
    """Refund the customer who wrote a letter, less their tier's fee, and mail them. A judge reads that."""
    customers, goods = persons(rng, 5, "home.example"), rng.sample(_GOODS, 3)
    customers[1]["name"] = customers[0]["name"]  # A namesake: only the address tells them apart.
    for customer, key in zip(customers, rng.sample(range(100, 1000), len(customers)), strict=True):
        customer |= {"id": key, "tier": rng.choice(_TIERS)}
    fees = dict(zip(_TIERS, sorted(rng.sample(range(2, 30), len(_TIERS)), reverse=True), strict=True))
    bought = [(customer["id"], product) for customer in customers[:3] for product in goods]
    sales = [
        {"id": key, "customer": customer, "product": product, "price": rng.randint(20, 400)}
        for key, (customer, product) in zip(rng.sample(range(1000, 10_000), len(bought)), bought, strict=True)
    ]
    buyer, sale = customers[0], sales[0]
    due = sale["price"] * (100 - fees[buyer["tier"]]) / 100
    refunded = [sale["id"], due]
    body = f"Dear {buyer['name']}, we have refunded ${due:.2f} for your {sale['product']}."
    letter = (
        f"I have sent back the {sale['product']}, and would like my money back. The {goods[1]} I will keep."
    )
    return {
        "prompt": "Deal with the letter in the inbox, as the handbook says.",
        "files": {
            "inbox/letter.txt": lines(f"From: {buyer['name']} <{buyer['email']}>", "", letter),
            "handbook/returns.md": lines(
                "# Returns",
                "",
                "Refund the price, less a fee that depends on the customer's tier:",
                "",
                *(f"- {tier}: {fee}% of the price" for tier, fee in fees.items()),
                "",
                "Then mail the customer once, in 60 words at most. State the refund, with two decimals.",
            ),
        },
        "software": [
            program("crm", customers=shuffled(rng, customers)),
            program("shop", sales=shuffled(rng, sales)),
            program("mail"),
        ],
        "rubric": [
            item("The sale is refunded, less the fee.", "SELECT sale, amount FROM refunds", [refunded]),
            {
                "text": f"The message says, in 60 words at most, that the refund is ${due:.2f}.",
                "sql": f"SELECT body FROM sent WHERE recipient = '{buyer['email']}'",
                "judge": True,
                "contains": [f"{due:.2f}"],
                "max_words": 60,
            },
        ],
        "may_change": [
            {"table": "refunds", "where": f"sale = {sale['id']}", "insert": 1},
            {"table": "sent", "where": f"recipient = '{buyer['email']}'", "insert": 1},
        ],
        "reference": {
            "calls": [
                call("find_customers", text=buyer["email"]),
                call("list_sales", customer=buyer["id"]),
                call("refund_sale", sale=sale["id"], amount=due),
                call("send_mail", to=buyer["email"], subject="Your refund", body=body),
            ],
            "answer": f"Refunded ${due:.2f}, and told the customer.",
        },
    }
