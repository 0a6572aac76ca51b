"""Two agents in one trace, with the official SDK. It takes the global tracer, so it runs as a program."""

import asyncio
import sys

import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor


async def main(base, token):
    headers, provider = {"Authorization": f"Bearer {token}"}, TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(f"{base}/v1/traces", headers=headers)))
    trace.set_tracer_provider(provider)
    tracer, both_decided = trace.get_tracer("agents"), asyncio.Barrier(2)

    def span(operation, **more):
        return tracer.start_as_current_span(
            operation, attributes={"gen_ai.operation.name": operation, **more}
        )

    async def agent(client, model, tool):
        with span("invoke_agent"):
            with span("chat", **{"gen_ai.request.model": model}):
                await asyncio.sleep(0)
            await both_decided.wait()
            with tracer.start_as_current_span("a framework's own step"), span("execute_tool"):
                await client.call_tool(tool, {})

    async with (
        httpx2.AsyncClient(headers=headers) as http,
        Client(streamable_http_client(f"{base}/crm/mcp", http_client=http)) as client,
    ):
        with span("invoke_workflow"):
            await asyncio.gather(agent(client, "first-model", "echo"), agent(client, "second-model", "send"))
    provider.shutdown()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
