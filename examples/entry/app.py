"""An application that knows nothing of the gateway or of budgets. It has only been given other base URLs."""

import asyncio
import os

import httpx
from fastapi import FastAPI
from openai import AsyncOpenAI

app = FastAPI()
search = httpx.AsyncClient(base_url=os.environ["SEARCH_URL"])
llm = AsyncOpenAI(base_url=os.environ["LLM_URL"], api_key="none")


@app.get("/ask")
async def ask(question: str, dawdle_ms: float = 0) -> dict[str, object]:
    found = await search.post("/collections/docs/points/query", json={"query": [1.0, 0.0], "limit": 3})
    await asyncio.sleep(dawdle_ms / 1000)  # stands for slow work of its own
    completion = await llm.chat.completions.create(
        model="simulated",
        messages=[{"role": "system", "content": found.text}, {"role": "user", "content": question}],
        extra_body={"min_tokens": 60},
    )
    return {"answer": completion.choices[0].message.content, "finish_reason": completion.choices[0].finish_reason}
