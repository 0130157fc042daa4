"""Options for dialling. They stand apart from rpc.server, so that a client loads no server code."""

MAX_MESSAGE_BYTES = 64 * 2**20
"""This is several times the largest vocabulary. gRPC's own limit of 4 MiB is below Llama 3's."""

CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    # The default backoff grows to two minutes, and a restarted server would sit unused that long.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
    # An http_proxy variable meant for the internet would otherwise capture internal calls.
    ("grpc.enable_http_proxy", 0),
)

FINISH_ON_DRAIN = "x-drain", "finish"
"""The metadata of Attach by which a coordinator says that it understands Status.finishing."""

KNOWS_POOLING = "x-pooling", "1"
"""The metadata of Attach by which a coordinator says that it understands Hello.pooling."""
