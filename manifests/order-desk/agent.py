"""Takes orders. POST /ITEM adds one at the listed price, and GET / gives the caller's total."""

import json
import sqlite3
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.error import HTTPError
from urllib.parse import quote
from urllib.request import urlopen

import enclave_agent

DATABASE = "/state/orders.db"


def query(sql, *values):
    with closing(sqlite3.connect(DATABASE, timeout=30)) as db, db:
        return db.execute(sql, values).fetchone()


def price_of(item):
    # Plain HTTP here. It leaves the enclave by mutual TLS, and only to the attested price list.
    with urlopen(f"http://prices.example.com/{quote(item, safe='')}", timeout=30) as reply:
        return json.load(reply)["cents"]


class Desk(BaseHTTPRequestHandler):
    def do_GET(self):
        sql = "SELECT COUNT(*), TOTAL(cents) FROM orders WHERE customer = ?"
        count, cents = query(sql, customer := self.customer())
        body = json.dumps({"customer": customer, "orders": count, "cents": int(cents)}) + "\n"
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    def do_POST(self):
        try:
            cents = price_of(item := self.path[1:])
        except OSError as error:
            is_unknown = isinstance(error, HTTPError) and error.code == 404
            self.send_error(404 if is_unknown else 502)
            return
        query("INSERT INTO orders VALUES (?, ?, ?)", self.customer(), item, cents)
        try:
            enclave_agent.checkpoint()  # so an order that was confirmed survives a lost machine
        except (enclave_agent.Refused, enclave_agent.Unavailable):
            self.send_error(503, "The order may or may not be kept")
            return
        self.do_GET()

    def customer(self):
        return enclave_agent.caller(self.client_address).name

    def log_message(self, *_):
        """The host reads the console, and must not learn what is ordered."""


query("CREATE TABLE IF NOT EXISTS orders (customer, item, cents)")
ThreadingHTTPServer(("127.0.0.1", 8000), Desk).serve_forever()
