# What Redis gives a script, beside Lua 5.1.
base: lua51
globals:
  KEYS: { any: true }
  ARGV: { any: true }
  cjson.decode: { args: [{ type: string }] }
  cjson.encode: { args: [{ type: any }] }
  cjson.null: { property: read-only }
  redis.acl_check_cmd: { args: [{ type: "..." }] }
  redis.call: { args: [{ type: "..." }] }
  redis.error_reply: { args: [{ type: string }] }
  redis.pcall: { args: [{ type: "..." }] }
  redis.sha1hex: { args: [{ type: string }] }
  struct.pack: { args: [{ type: "..." }] }
  struct.unpack: { args: [{ type: "..." }] }
