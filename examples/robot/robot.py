#!/usr/bin/env python3
"""A pretend robot that takes spoken-style orders through shortlist.

    pip install openai
    shortlist serve &
    examples/robot/robot.py "Drive to the kitchen" "How much battery is left?"

Without arguments it reads one order a line. Nothing here is special to shortlist but the URL.
"""

import argparse
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from openai import OpenAI, OpenAIError

MAX_ROUNDS = 5
PLACES = ["dock", "kitchen", "office", "workshop"]


@dataclass
class Robot:
    """Put your own drivers behind these methods. Each docstring is what the model reads."""

    place: str = "dock"
    battery_percent: int = 82
    light_is_on: bool = False

    def get_battery(self) -> dict[str, Any]:
        """Report how much charge is left in the battery."""
        return {"battery_percent": self.battery_percent}

    def get_location(self) -> dict[str, Any]:
        """Report where the robot is now."""
        return {"place": self.place}

    def drive_to(self, place: str) -> dict[str, Any]:
        """Drive to a named place."""
        self.place, self.battery_percent = place, max(self.battery_percent - 3, 0)
        return {"arrived_at": place}

    def set_light(self, on: bool) -> dict[str, Any]:
        """Switch the work light on or off."""
        self.light_is_on = on
        return {"light_is_on": on}


def definition(action: Callable[..., Any], **properties: Any) -> Any:
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": action.__name__, "description": action.__doc__, "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [
    definition(Robot.get_battery),
    definition(Robot.get_location),
    definition(Robot.drive_to, place={"type": "string", "enum": PLACES}),
    definition(Robot.set_light, on={"type": "boolean"}),
]


def obey(client: OpenAI, robot: Robot, order: str) -> str:
    """Carries out the model's calls until it answers in words."""
    messages: list[Any] = [{"role": "user", "content": order}]
    for _ in range(MAX_ROUNDS):
        reply = client.chat.completions.create(
            model="shortlist", messages=messages, tools=TOOLS, max_tokens=100
        )
        message = reply.choices[0].message
        if not message.tool_calls:
            return message.content or ""
        messages.append(message)
        for call in message.tool_calls:
            assert call.type == "function"
            name, arguments = call.function.name, call.function.arguments
            # A daemon with --tools offers those too, and this robot has only its own.
            is_ours = any(tool["function"]["name"] == name for tool in TOOLS)
            result = getattr(robot, name)(**json.loads(arguments)) if is_ours else {"error": "no such tool"}
            print(f"  {name}({arguments}) -> {json.dumps(result)}")
            messages.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps(result)})
    return f"I gave up after {MAX_ROUNDS} rounds."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("orders", nargs="*")
    parser.add_argument("--url", default="http://127.0.0.1:8080/v1")
    parser.add_argument("--api-key", default="none")
    arguments = parser.parse_args()
    client, robot = OpenAI(base_url=arguments.url, api_key=arguments.api_key), Robot()
    try:
        for order in filter(str.strip, arguments.orders or sys.stdin):
            print(obey(client, robot, order.strip()), flush=True)
    except OpenAIError as error:
        sys.exit(f"error: {arguments.url}: {error}")


if __name__ == "__main__":
    main()
