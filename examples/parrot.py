"""A reply model for the voice kind: it says back what it heard.

duplexfleet up voice --adapter examples.parrot:Parrot
"""

from collections.abc import AsyncGenerator

from duplexfleet.conversation import Message
from duplexfleet.events import Text
from duplexfleet_workers.api import Meter, Prompt, ReplyModel, Session


class Parrot(ReplyModel):
    id = "parrot"

    async def reply(
        self, session: Session, prompt: Prompt, meter: Meter
    ) -> AsyncGenerator[Text, None]:
        heard = [i.words for i in prompt.items if isinstance(i, Message) and i.role == "user"]
        yield Text(f"You said: {heard[-1]}" if heard else "Say something.")
