"""`vendor_review VENDOR` writes out/review.md."""

import argparse

from vendor_review.crew import VendorReview


def run():
    parser = argparse.ArgumentParser(prog="vendor_review")
    parser.add_argument("vendor")
    print(VendorReview().crew().kickoff(inputs={"vendor": parser.parse_args().vendor}).raw)
