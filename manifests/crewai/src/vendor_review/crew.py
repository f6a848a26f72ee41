"""An analyst reads the records with a tool, and a writer reports on what the analyst found."""

import csv
from datetime import date
from pathlib import Path

from crewai import Agent, Crew, Task
from crewai.project import CrewBase, agent, crew, task
from crewai.tools import tool


@tool
def delivery_record(vendor: str) -> str:
    """Count a vendor's late deliveries."""
    with Path("data/deliveries.csv").open(encoding="utf-8", newline="") as file:
        delays = [
            (date.fromisoformat(row["arrived"]) - date.fromisoformat(row["promised"])).days
            for row in csv.DictReader(file)
            if row["vendor"] == vendor
        ]
    late = [days for days in delays if days > 0]
    return (
        f"{len(late)} of {len(delays)} deliveries were late, by up to {max(late, default=0)} days."
    )


@CrewBase
class VendorReview:
    @agent
    def analyst(self) -> Agent:
        return Agent(config=self.agents_config["analyst"], tools=[delivery_record])

    @agent
    def writer(self) -> Agent:
        return Agent(config=self.agents_config["writer"])

    @task
    def analyse(self) -> Task:
        return Task(config=self.tasks_config["analyse"])

    @task
    def report(self) -> Task:
        return Task(config=self.tasks_config["report"])

    @crew
    def crew(self) -> Crew:
        return Crew(agents=self.agents, tasks=self.tasks)
